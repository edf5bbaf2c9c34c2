"""What a language model may sample, and its ids as audio, whole or as they arrive."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from transformers import LogitsProcessor, PreTrainedTokenizerBase

from ..codec.defaults import CHUNK_SECONDS, chunk_frames
from ..codec.flat_ids import IdReader, Sequences, as_sequences
from ..codec.modeling_lace_codec import LaceCodecModel
from ..codec.streamers import AudioStreamer
from ..codec.tokens import from_codes
from ..quantization.segments import Ints
from .models import check_size
from .vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_UNFINISHED_TOKEN = re.compile(r"<[^<>\s]{0,64}\Z")

Generated = Sequences | str | Sequence[str] | Mapping[str, Any]
"""A model's ids, their text as a server gives it, or the output of `generate` that holds them."""


class SpeechLogitsProcessor(LogitsProcessor):
    """After the speech's marker it allows one code for each layer in order, and after those any flat id or the end.

    With `allows_text`, text may come before the marker, and may end the speech. It keeps no state, so it serves any
    batch, beam search and any number of calls.
    """

    def __init__(self, vocabulary: Vocabulary, allows_text: bool) -> None:
        self.vocabulary = vocabulary
        self.allows_text = allows_text

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        """`(batch, vocabulary)` scores, with minus infinity for what cannot follow `(batch, ids)`."""
        check_size(scores.shape[-1], self.vocabulary)
        allowed = np.stack([self._allowed(ids, scores.shape[-1]) for ids in input_ids.numpy(force=True)])
        return scores.masked_fill(torch.from_numpy(~allowed).to(scores.device), -torch.inf)

    def _allowed(self, ids: Ints, size: int) -> np.ndarray:
        vocabulary = self.vocabulary
        layout = vocabulary.layout
        num_spoken = len(vocabulary.open_speech(ids)) - 1
        if 0 <= num_spoken < layout.num_quantizers:
            first = vocabulary.offset + num_spoken * layout.codebook_size
            allowed = np.zeros(size, bool)
            allowed[first : first + layout.codebook_size] = True
            return allowed
        is_speaking = num_spoken > 0
        allowed = np.full(size, self.allows_text)
        allowed[vocabulary.added] = is_speaking
        allowed[vocabulary.ends] = is_speaking or self.allows_text
        allowed[vocabulary.speech_marker] = self.allows_text or not is_speaking
        allowed[vocabulary.voice_marker] = False
        return allowed


class _SpeechFinder:
    """Finds the speech in a model's ids as they come. They may begin within speech, as those without a prompt do.

    After an end or a voice's marker, none counts until the speech's marker. Text that strays into speech is dropped.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._is_speaking = True

    def push(self, ids: Ints) -> list[Ints]:
        """The flat ids that go on with the speech so far, and then those after each marker."""
        vocabulary = self.vocabulary
        edges = np.flatnonzero(np.isin(ids, [vocabulary.speech_marker, vocabulary.voice_marker, *vocabulary.ends]))
        first, *others = np.split(ids, edges)
        parts = [first if self._is_speaking else first[:0]]
        for part in others:
            self._is_speaking = part[0] == vocabulary.speech_marker
            parts += [part] * int(self._is_speaking)
        return [part[vocabulary.is_audio(part)] - vocabulary.offset for part in parts]


@dataclass(frozen=True)
class IdDecoder:
    """Decodes whatever a model samples. A layer that has had no code yet has that of silence."""

    tokenizer: PreTrainedTokenizerBase
    vocabulary: Vocabulary
    codec: LaceCodecModel
    channels: int

    def sequences(self, generated: Generated) -> list[Ints]:
        """A copy of each sequence's `(ids,)`, without the negative ones that labels have."""
        ids: Any = generated["sequences"] if isinstance(generated, Mapping) else generated
        if isinstance(ids, str):
            ids = self.vocabulary.ids_in(ids, self.tokenizer)
        elif isinstance(ids, list | tuple) and ids and isinstance(ids[0], str):
            ids = [self.vocabulary.ids_in(text, self.tokenizer) for text in ids]
        is_one_id = isinstance(ids, int) or getattr(ids, "ndim", None) == 0
        found = [each.numpy(force=True) for each in as_sequences([ids] if is_one_id else ids)]
        largest = max((each.max(initial=0) for each in found), default=0)
        # Counting a tokenizer's tokens is too slow for each id of a stream.
        if largest >= self.vocabulary.added.stop and largest >= len(self.tokenizer):
            raise self.vocabulary.unknown(f"The id {largest}")
        return [each[each >= 0] for each in found]

    def sequence(self, generated: Generated) -> Ints:
        """`sequences` where there must be only one."""
        if len(found := self.sequences(generated)) > 1:
            raise ValueError(f"This takes one sequence, not {len(found)}. For a batch, use processor.batch_decode.")
        return found[0]

    def audio(self, ids: Ints) -> torch.Tensor | None:
        """That of all the speech in a model's `(ids,)`, on the CPU, or None if they have none."""
        parts = []
        for speech in filter(len, _SpeechFinder(self.vocabulary).push(ids)):
            codes = self.by_channel(IdReader(self.vocabulary.layout).push(speech, is_last=True))
            parts.append(self.codec.decode(**from_codes(codes)).audio_values[:, 0].cpu())
        return self.joined(parts) if parts else None

    def decode(self, ids: Ints) -> torch.Tensor:
        """The same, but no speech is an error, and speech that does not end is reported."""
        if (audio := self.audio(ids)) is None:
            raise self.no_speech(len(ids))
        if len(self.vocabulary.open_speech(ids)):
            report_cut_off()
        return audio

    def by_channel(self, codes: Ints) -> torch.Tensor:
        """The `(layers, frames)` of `IdReader` as `(channels, layers, frames)`."""
        rows = torch.from_numpy(codes).unflatten(0, (self.channels, -1))
        return rows.where(rows >= 0, self._silence) if (rows < 0).any() else rows

    def joined(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        """Some `(channels, samples)` as one, which for one channel is `(samples,)`."""
        return torch.cat([torch.zeros(self.channels, 0), *parts], 1).squeeze(0)

    def no_speech(self, num_ids: int) -> ValueError:
        """The error for so many ids that gave no audio."""
        vocabulary = self.vocabulary
        if not num_ids:
            return ValueError(
                "The answer is empty, so it has no speech. A server may hide tokens that are spelled <|…|>, "
                "which llama-server shows with --special."
            )
        return ValueError(
            f"These ids hold no speech, whose ids are {vocabulary.offset} to {vocabulary.speech_marker - 1}. An answer "
            "in text is read by processor.decode_turns, and the ids of a token set by lace_hf.unflatten_tokens."
        )

    @cached_property
    def _silence(self) -> torch.Tensor:
        """`(layers, 1)` codes."""
        silence = torch.zeros(1, 1, self.codec.config.sampling_rate)
        depth = self.vocabulary.layout.num_quantizers // self.channels
        codes = self.codec.encode(silence, compression_rate=1, num_quantizers=depth).audio_codes
        return codes[0, :, codes.shape[-1] // 2, None].cpu()


def report_cut_off() -> None:
    logger.warning("The speech was cut off before its end. Raise max_new_tokens or max_length, or ask for less.")


class LiveIdDecoder:
    """Turns one stream of a model's ids into audio. `LaceLMProcessor.live_decoder` makes it."""

    def __init__(self, decoder: IdDecoder, chunk_seconds: float | None, needs_speech: bool = True) -> None:
        self._decoder = decoder
        self._needs_speech = needs_speech
        self._finder = _SpeechFinder(decoder.vocabulary)
        self._reader = IdReader(decoder.vocabulary.layout)
        self._live = decoder.codec.live_decoders(decoder.channels)
        # A causal codec gives the same audio in any chunks, so it need not wait for one to fill.
        self._is_eager = chunk_seconds is None and not self._live.delay_seconds
        self._chunk = chunk_frames(CHUNK_SECONDS if chunk_seconds is None else chunk_seconds, decoder.codec.config)
        self._waiting = np.zeros((decoder.vocabulary.layout.num_quantizers, 0), np.int64)
        self._unfinished = ""
        self._num_ids = 0
        self._is_flushed = False

    def push(self, ids: Generated) -> torch.Tensor:
        """Take the next id, or any number of them, and return the `(samples,)` or `(channels, samples)` now ready."""
        if self._is_flushed:
            raise ValueError("This stream has ended. Make a new streamer or decoder for each generation.")
        text = self._unfinished + ids if isinstance(ids, str) else ""
        # A piece of text may end in the middle of a token.
        whole = _UNFINISHED_TOKEN.sub("", text)
        sequence = self._decoder.sequence(whole if isinstance(ids, str) else ids)
        self._unfinished = text[len(whole) :]
        self._num_ids += len(sequence)

        first, *others = self._finder.push(sequence)
        audio = self._decode(first, is_last=False)
        for speech in others:
            audio += self._end_speech()
            audio += self._decode(speech, is_last=False)
        return self._decoder.joined(audio)

    def flush(self) -> torch.Tensor:
        """End the stream, and return the audio that is left."""
        self._is_flushed = True
        if self._needs_speech:
            raise self._decoder.no_speech(self._num_ids)
        return self._decoder.joined(self._end_speech())

    def _end_speech(self) -> list[torch.Tensor]:
        audio = self._decode(np.zeros(0, np.int64), is_last=True)
        self._reader = IdReader(self._decoder.vocabulary.layout)
        return [*audio, torch.stack([self._live.flush(each) for each in range(self._decoder.channels)]).cpu()]

    def _decode(self, speech: Ints, is_last: bool) -> list[torch.Tensor]:
        self._needs_speech &= not len(speech)
        codes = np.hstack([self._waiting, self._reader.push(speech, is_last)])
        ready = codes.shape[1] - (0 if self._is_eager or is_last else codes.shape[1] % self._chunk)
        self._waiting = codes[:, ready:]
        if not ready:
            return []
        audio = []
        for chunk in self._decoder.by_channel(codes[:, :ready]).split(ready if self._is_eager else self._chunk, -1):
            decoded = self._live.push({channel: from_codes(own[None]) for channel, own in enumerate(chunk)})
            audio.append(torch.stack([decoded[channel] for channel in range(len(chunk))]).cpu())
        return audio


class IdStreamer(AudioStreamer):
    """A `streamer` for `generate`, which yields the audio of the turn that it generates."""

    def __init__(self, decoder: IdDecoder, chunk_seconds: float | None, timeout: float | None, text: bool) -> None:
        super().__init__(timeout)
        self._decoder = decoder
        self._live = LiveIdDecoder(decoder, chunk_seconds, needs_speech=not text)

    def _check(self, value: torch.Tensor) -> None:
        self._decoder.sequence(value)

    def _decode(self, values: Iterator[torch.Tensor]) -> Iterator[torch.Tensor]:
        vocabulary = self._decoder.vocabulary
        is_in_speech = None
        for index, ids in enumerate(map(self._decoder.sequence, values)):
            # Of a prompt, only speech that it leaves open is played.
            yield self._live.push(ids if index else vocabulary.open_speech(ids))
            is_in_speech = bool(vocabulary.is_audio(ids[-1:]).any())
        if is_in_speech is not None:  # Otherwise `generate` has failed before it began.
            yield self._live.flush()
        if is_in_speech:
            report_cut_off()
