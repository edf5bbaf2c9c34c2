"""`speak`: written text to audio, sentence by sentence. generation_lace_tts.py shows the way down to one step."""

import os
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm.auto import tqdm

from ..audio.samples import Samples
from ..codec.modeling_lace_codec import LaceCodecModel
from ..codec.tokens import LaceTokens
from .loop import History, overall_reason, run_to_end
from .modeling_lace_tts import LaceTTSForCausalLM
from .request import make_request
from .speaker import Speaker
from .text.normalization import read_sentences
from .text.sentences import Sentence
from .tokenization_lace import LacePhonemeTokenizer, refuse_mute

_SENTENCE_PAUSE_SECONDS = 0.25
_BLOCK_PAUSE_SECONDS = 0.6
# A stream's first piece is short, so that sound starts soon. Later ones grow, as each decodes its past again.
_FIRST_PIECE_SECONDS = 0.5
_LONGEST_PIECE_SECONDS = 2.0


class SpokenPart(NamedTuple):
    """A sentence as it was written, `(samples,)` audio, and why the model stopped: `"end"` or `"length"`.

    In a stream, a sentence comes in several pieces, and all but its last have the `stop_reason` None.
    """

    text: str
    audio: Samples
    stop_reason: str | None


def speak(
    model: LaceTTSForCausalLM,
    text: str,
    voice: Samples | None = None,
    seed: int | None = None,
    *,
    sampling_rate: int | None = None,
    stream: bool = False,
    **settings: Any,
) -> Iterator[SpokenPart]:
    """Speak `text` sentence by sentence. Each but the last ends in a pause, which is longer after a paragraph.

    Args:
        model: The TTS model.
        text: Plain or Markdown, of any length. `normalize_text` shows how it is read.
        voice: A `(samples,)` reference clip. Without one, the model picks a voice.
        seed: Makes the speech repeatable.
        sampling_rate: That of `voice`, if it is not the codec's.
        stream: Give the audio in pieces while it is generated. A streaming decoder reads the same tokens.
        settings: Fields of `Sampling`, for each sentence.
    """
    if not isinstance(text, str):
        raise TypeError(f"speak takes one text as a string, not {type(text).__name__}. Call it once for each.")
    if isinstance(voice, str | os.PathLike):
        raise TypeError("voice takes samples, not a name or a path. Read the file first.")
    processor = model.config.processor()
    rate = model.config.codec_config.sampling_rate
    sentences = _tokenize_sentences(text, processor.tokenizer)
    first = next(sentences, None)
    if first is None:
        refuse_mute(text)
    voice_rate = sampling_rate or rate
    reference = None if voice is None else model.reference_tokens(*processor.references(voice, voice_rate, 1))
    speaker = Speaker(model, make_request(model, settings, seed), reference)
    decode = _decode_in_pieces if stream else _decode_whole

    with tqdm(desc="Speaking", total=len(text), unit="char", delay=2, leave=False) as progress:
        in_order: Iterable[Any] = chain([first], sentences, [None])
        for (sentence, ids), following in pairwise(in_order):
            pause = _BLOCK_PAUSE_SECONDS if sentence.ends_block else _SENTENCE_PAUSE_SECONDS
            for audio, stop_reason in decode(model.codec, speaker.say(ids)):
                samples = audio.cpu().numpy()
                if stop_reason is not None and following is not None:
                    samples = np.pad(samples, (0, round(pause * rate)))
                yield SpokenPart(sentence.text, samples, stop_reason)
            progress.update(len(sentence.text))


def _tokenize_sentences(text: str, tokenizer: LacePhonemeTokenizer) -> Iterator[tuple[Sentence, torch.Tensor]]:
    """Each sentence that has something to say, with its `(symbols,)` ids."""
    for sentence, words in read_sentences(text, tokenizer.language):
        if symbols := tokenizer.symbols_of(words):
            yield sentence, torch.tensor(tokenizer.convert_tokens_to_ids(symbols))


def _decode_whole(codec: LaceCodecModel, steps: Iterable[History]) -> Iterator[tuple[torch.Tensor, str | None]]:
    """A sentence's `(samples,)` audio in one piece, with its stop reason."""
    speech = run_to_end(steps)
    yield codec.decode(speech.codes, speech.durations).audio_values[0, 0], speech.stop_reasons[0]


def _decode_in_pieces(codec: LaceCodecModel, steps: Iterable[History]) -> Iterator[tuple[torch.Tensor, str | None]]:
    """A sentence's `(samples,)` audio while it is generated. Only the last piece has a stop reason."""
    decoder = codec.live_decoder()
    parts = []
    segments = []
    seconds = 0.0
    piece_seconds = _FIRST_PIECE_SECONDS
    for history in steps:
        if history.steps == 1:
            parts.append(history)
        segment = history.newest_segment()
        if segment is None:
            continue
        segments.append(segment)
        seconds += int(segment[0, -1]) / codec.config.frame_rate
        if seconds >= piece_seconds:
            yield decoder.push(_tokens(segments)), None
            segments = []
            seconds = 0.0
            piece_seconds = min(1.25 * piece_seconds, _LONGEST_PIECE_SECONDS)
    rest = [decoder.push(_tokens(segments))] if segments else []
    yield torch.cat([*rest, decoder.flush()]), overall_reason(parts)


def _tokens(segments: list[torch.Tensor]) -> LaceTokens:
    """From `(1, layers + 1)` segments, each with its duration after its codes."""
    stacked = torch.stack(segments, -1)
    codes = stacked[:, :-1]
    return LaceTokens(codes, stacked[:, -1:].expand_as(codes))
