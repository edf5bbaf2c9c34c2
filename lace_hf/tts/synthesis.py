"""Text of any length to speech in one voice."""

import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm.auto import tqdm

from ..audio.samples import Samples
from ..codec.modeling_lace_codec import LaceCodecModel
from ..codec.tokens import LaceTokens
from .loop import Call, Narration, overall_reason
from .modeling_lace_tts import LaceTTSForCausalLM
from .sampling import resolve
from .text.normalization import read_sentences
from .tokenization_lace import refuse_mute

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
    stream: bool = False,
    **settings: Any,
) -> Iterator[SpokenPart]:
    """Speak `text` sentence by sentence. Each but the last ends in a pause, which is longer after a paragraph.

    Args:
        model: The TTS model.
        text: Plain or Markdown, of any length. `normalize_text` shows how it is read.
        voice: A `(samples,)` reference clip at the codec's sampling rate. Without one, the model picks a voice.
        seed: Makes the speech repeatable.
        stream: Give the audio in pieces while it is generated. A streaming decoder reads the same tokens.
        settings: Fields of `Sampling`, for each sentence.
    """
    if not isinstance(text, str):
        raise TypeError(f"speak takes one text as a string, not {type(text).__name__}. Call it once for each.")
    if isinstance(voice, str | os.PathLike):
        raise TypeError("voice takes samples at the codec's sampling rate, not a name or a path. Read the file first.")
    processor, rate = model.config.processor(), model.config.codec_config.sampling_rate
    read = (
        (each, processor.tokenizer.symbols_of(words)) for each, words in read_sentences(text, model.config.language)
    )
    sentences = ((each, processor.tokenizer.convert_tokens_to_ids(symbols)) for each, symbols in read if symbols)
    if (upcoming := next(sentences, None)) is None:
        refuse_mute(text)
    reference = None if voice is None else model.reference_tokens(*processor.references(voice, rate, 1))
    call = Call.of(model, resolve(model.generation_config, None, settings), seed)
    narration = Narration(call, reference)
    with tqdm(desc="Speaking", total=len(text), unit="char", delay=2, leave=False) as progress:
        while upcoming:
            (sentence, ids), upcoming = upcoming, next(sentences, None)
            reasons: list[str] = []
            segments = _segments(narration, torch.tensor(ids), reasons, stream)
            pieces = _decoded_stream(model.codec, segments) if stream else [(_decoded(model.codec, segments), True)]
            pause = _BLOCK_PAUSE_SECONDS if sentence.ends_block else _SENTENCE_PAUSE_SECONDS
            for audio, is_last in pieces:
                samples = np.pad(audio.cpu().numpy(), (0, round(pause * rate) if is_last and upcoming else 0))
                yield SpokenPart(sentence.text, samples, overall_reason(reasons) if is_last else None)
            progress.update(len(sentence.text))


def _segments(narration: Narration, ids: torch.Tensor, reasons: list[str], at_once: bool) -> Iterator[torch.Tensor]:
    """Each whole `(1, layers + 1)` segment, at once or when its part ends. Why each part stopped goes in `reasons`."""
    for state in narration.say(ids):
        if at_once and (segment := state.newest_segment()) is not None:
            yield segment
        if state.is_done():
            reasons += state.stop_reasons()
            if not at_once:
                codes, durations = state.tokens()
                yield from torch.cat([codes, durations[:, :1]], 1).unbind(-1)


def _tokens(segments: Iterable[torch.Tensor]) -> LaceTokens:
    rows = torch.stack(list(segments), -1)
    return LaceTokens(rows[:, :-1], rows[:, -1:].expand_as(rows[:, :-1]))


def _decoded(codec: LaceCodecModel, segments: Iterable[torch.Tensor]) -> torch.Tensor:
    return codec.decode(**_tokens(segments)).audio_values[0, 0]


def _decoded_stream(codec: LaceCodecModel, segments: Iterable[torch.Tensor]) -> Iterator[tuple[torch.Tensor, bool]]:
    """Pieces of audio, each with whether it is the last."""
    decoder, waiting, seconds, wanted = codec.live_decoder(), list[torch.Tensor](), 0.0, _FIRST_PIECE_SECONDS
    for segment in segments:
        waiting.append(segment)
        seconds += int(segment[0, -1]) / codec.config.frame_rate
        if seconds >= wanted:
            yield decoder.push(_tokens(waiting)), False
            waiting, seconds, wanted = [], 0.0, min(1.25 * wanted, _LONGEST_PIECE_SECONDS)
    rest = [decoder.push(_tokens(waiting))] if waiting else []
    yield torch.cat([*rest, decoder.flush()]), True
