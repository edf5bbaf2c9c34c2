"""What a language model may sample, and its ids as audio, whole or as they arrive."""

import queue
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from transformers import LogitsProcessor, PreTrainedTokenizerBase
from transformers.generation import BaseStreamer

from ..codec.defaults import CHUNK_SECONDS, chunk_frames
from ..codec.flat_ids import Sequences, as_sequences, hold
from ..codec.modeling_lace_codec import LaceCodecModel
from ..codec.tokens import from_codes
from ..quantization.segments import Ints
from .vocabulary import Vocabulary


class SpeechLogitsProcessor(LogitsProcessor):
    """Allows one code for each layer in order, and after those any flat id or the end.

    It keeps no state, so it serves any batch, beam search and any number of calls.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        """`(batch, vocabulary)` scores, with minus infinity for what cannot follow `(batch, ids)`."""
        vocabulary = self.vocabulary
        layout = self.vocabulary.layout
        check_size(scores.shape[-1], vocabulary)
        ids = torch.arange(scores.shape[-1], device=scores.device)
        places = torch.arange(input_ids.shape[1])
        last_marker, last_end = (
            torch.where(input_ids == each, places.to(input_ids.device), -1).amax(-1, keepdim=True).to(scores.device)
            for each in (vocabulary.speech_marker, vocabulary.end)
        )
        spoken = len(places) - 1 - last_marker
        flat = ids - vocabulary.offset
        allowed = torch.where(
            spoken < layout.num_quantizers,
            flat // layout.codebook_size == spoken,
            (flat >= 0) & (flat < len(layout)) | (ids == vocabulary.end),
        )
        # A prompt from the tokenizer alone lacks the marker.
        allowed = torch.where(last_marker > last_end, allowed, ids == vocabulary.speech_marker)
        return scores.masked_fill(~allowed, -torch.inf)


def check_size(model_size: int, vocabulary: Vocabulary) -> None:
    """Raise unless a model with so many ids has room for the audio's."""
    if model_size < vocabulary.added.stop:
        raise ValueError("This model has no audio ids. Call processor.resize_model(model), and train it.")


Generated = Sequences | str | Sequence[str] | Mapping[str, Any]
"""A model's ids, their text as a server gives it, or the output of `generate` that holds them."""


@dataclass
class IdDecoder:
    """Decodes whatever a model samples. A layer that has had no code yet has that of silence."""

    tokenizer: PreTrainedTokenizerBase
    vocabulary: Vocabulary
    codec: LaceCodecModel

    def sequences(self, generated: Generated) -> list[Ints]:
        """A copy of each sequence's `(ids,)`."""
        ids: Any = generated["sequences"] if isinstance(generated, Mapping) else generated
        if isinstance(ids, str) or (isinstance(ids, list | tuple) and ids and isinstance(ids[0], str)):
            ids = self.tokenizer(ids, add_special_tokens=False, verbose=False)["input_ids"]
        is_one_id = isinstance(ids, int) or getattr(ids, "ndim", None) == 0
        return [each.numpy(force=True).copy() for each in as_sequences([ids] if is_one_id else ids)]

    def sequence(self, generated: Generated) -> Ints:
        """`sequences` where there must be only one."""
        if len(found := self.sequences(generated)) > 1:
            raise ValueError(f"This takes one sequence, not {len(found)}. For a batch, use processor.batch_decode.")
        return found[0]

    def frame_codes(self, speech: Ints) -> torch.Tensor:
        """`(ids,)` flat ids to `(layers, frames)`."""
        codes = torch.from_numpy(hold(self.vocabulary.layout.changes(speech))[0])
        return codes.where(codes >= 0, self._silence) if (codes < 0).any() else codes

    def decode(self, ids: Ints) -> torch.Tensor:
        """A model's `(ids,)` to `(samples,)` on the CPU."""
        if not (codes := self.frame_codes(self.vocabulary.speech(ids))).numel():
            self.check_silent(ids)
            return torch.zeros(0)
        return self.codec.decode(**from_codes(codes[None])).audio_values[0, 0].cpu()

    def check_silent(self, ids: Ints) -> None:
        """Raise a `ValueError` unless `(ids,)` that gave no audio can be those of a model that said nothing."""
        vocabulary = self.vocabulary
        if len(ids) and ids[0] != vocabulary.end and vocabulary.speech_marker not in ids:
            raise ValueError(
                f"These ids hold no speech, whose ids are {vocabulary.offset} to {vocabulary.speech_marker - 1}. "
                "The ids of a token set have no such offset, and decode with lace_hf.unflatten_tokens."
            )

    @cached_property
    def _silence(self) -> torch.Tensor:
        """`(layers, 1)` codes."""
        silence = torch.zeros(1, 1, self.codec.config.sampling_rate)
        codes = self.codec.encode(silence, compression_rate=1, num_quantizers=self.vocabulary.layout.num_quantizers)
        return codes.audio_codes[0, :, codes.audio_codes.shape[-1] // 2, None].cpu()


class LiveIdDecoder:
    """Turns one stream of a model's ids into audio. `LaceLMProcessor.live_decoder` makes it."""

    def __init__(self, decoder: IdDecoder, chunk_seconds: float | None) -> None:
        self._decoder = decoder
        self._live = decoder.codec.live_decoder()
        # A causal codec gives the same audio in any chunks, so it need not wait for one to fill.
        self._is_eager = chunk_seconds is None and not self._live.delay_seconds
        self._chunk = chunk_frames(CHUNK_SECONDS if chunk_seconds is None else chunk_seconds, decoder.codec.config)
        self._ids = np.zeros(0, np.int64)
        self._unfinished = ""
        self._decoded = 0
        self._is_flushed = False

    def push(self, ids: Generated) -> torch.Tensor:
        """Take the next id, or any number of them, and return the `(samples,)` that are ready."""
        if self._is_flushed:
            raise ValueError("This stream has ended. Make a new streamer or decoder for each generation.")
        if isinstance(ids, str):  # A piece of text may end in the middle of a token.
            text = self._unfinished + ids
            whole = text.rfind(">") + 1
            ids = text[:whole]
            self._unfinished = text[whole:]
        self._ids = np.append(self._ids, self._decoder.sequence(ids))
        speech = self._decoder.vocabulary.speech(self._ids)
        layout = self._decoder.vocabulary.layout
        codes = self._decoder.frame_codes(speech)
        # After a code of any layer but the last, more may land on the same frame.
        is_open = len(speech) > 0 and speech[-1] < layout.first_wait - layout.codebook_size
        ready = max(codes.shape[1] - int(is_open) - self._decoded, 0)
        return self._decode(codes, ready if self._is_eager else ready - ready % self._chunk)

    def flush(self) -> torch.Tensor:
        """End the stream, and return the `(samples,)` that are left."""
        codes = self._decoder.frame_codes(self._decoder.vocabulary.speech(self._ids))
        self._is_flushed = True
        if not codes.numel():
            self._decoder.check_silent(self._ids)
        return torch.cat([self._decode(codes, max(codes.shape[1] - self._decoded, 0)), self._live.flush().cpu()])

    def _decode(self, codes: torch.Tensor, frames: int) -> torch.Tensor:
        if not frames:
            return torch.zeros(0)
        chunks = codes[None, :, self._decoded :][..., :frames].split(frames if self._is_eager else self._chunk, -1)
        self._decoded += frames
        return torch.cat([self._live.push(from_codes(chunk)) for chunk in chunks]).cpu()


class AudioStreamer(BaseStreamer):
    """A `streamer` for `generate`, which yields `(samples,)` as the ids arrive. `LaceLMProcessor.streamer` makes it.

    The audio is decoded by the thread that reads it, so that generation does not wait.
    """

    def __init__(self, decoder: IdDecoder, chunk_seconds: float | None, timeout: float | None) -> None:
        self._decoder = decoder
        self._queue = queue.SimpleQueue[Ints | None]()
        self._has_ended = False
        self._audio = filter(len, self._decode(LiveIdDecoder(decoder, chunk_seconds), timeout))

    def put(self, value: torch.Tensor) -> None:
        """Take the prompt, or the next ids."""
        if self._has_ended:
            raise ValueError("This streamer has ended. Call processor.streamer() for each generation.")
        self._queue.put(self._decoder.sequence(value))

    def end(self) -> None:
        """Note that no more ids will come."""
        self._has_ended = True
        self._queue.put(None)

    def __iter__(self) -> "AudioStreamer":
        return self

    def __next__(self) -> torch.Tensor:
        return next(self._audio)

    def _decode(self, decoder: LiveIdDecoder, timeout: float | None) -> Iterator[torch.Tensor]:
        while (ids := self._queue.get(timeout=timeout)) is not None:
            yield decoder.push(ids)
        yield decoder.flush()
