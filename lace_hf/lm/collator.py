"""Texts, clips and the rows of a data set to a language model's examples, and those to a batch."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Number
from typing import Any

import numpy as np
import soxr
import torch
from transformers import PreTrainedTokenizerBase

from ..audio.reader import read_mono
from ..audio.samples import Samples
from ..codec.feature_extraction_lace import LaceFeatureExtractor
from ..codec.flat_ids import Sequences, as_sequences, flatten_tokens
from ..codec.modeling_lace_codec import LaceCodecModel
from ..codec.tokens import union_align
from ..quantization.options import Options
from .vocabulary import Vocabulary, opening_ids, text_ids

NO_LOSS = -100

Example = dict[str, list[int]]
"""`input_ids` and `attention_mask`, and for training `labels`, with no padding."""


def example(prompt: list[int], speech: list[int], end: int | None) -> Example:
    """With an `end`, it is an example to train on, with a loss on the speech and the end. Without, it can go on."""
    said = speech if end is None else [*speech, end]
    labels = {} if end is None else {"labels": [NO_LOSS] * len(prompt) + said}
    return {"input_ids": prompt + said, "attention_mask": [1] * (len(prompt) + len(said))} | labels


def unpad(row: Mapping[str, Any]) -> Example:
    """The example in a row that was stored from a batch, or as a batch of one."""
    columns = {name: np.ravel(row[name]) for name in ("input_ids", "attention_mask", "labels") if name in row}
    mask = columns.setdefault("attention_mask", np.ones_like(columns["input_ids"]))
    return {name: values[mask != 0].tolist() for name, values in columns.items()}


def stack(examples: Sequence[Example], pad_id: int | None) -> dict[str, list[list[int]]]:
    """The examples by column, and padded unless `pad_id` is None.

    Prompts are padded on the left, as generation goes on from their last id.
    """
    width = 0 if pad_id is None else max(len(each["input_ids"]) for each in examples)
    fillers = {"input_ids": pad_id or 0, "attention_mask": 0, "labels": NO_LOSS}

    def padded(each: Example, name: str) -> list[int]:
        padding = [fillers[name]] * (width - len(each[name]))
        return each[name] + padding if "labels" in each else padding + each[name]

    return {name: [padded(each, name) for each in examples] for name in examples[0]}


_FILE = str | os.PathLike | Mapping
# Only a forked process has this module without having imported it.
_IMPORTED_BY = os.getpid()


@dataclass
class IdEncoder:
    """The half of `LaceLMProcessor` that makes a model's inputs."""

    tokenizer: PreTrainedTokenizerBase
    vocabulary: Vocabulary
    codec: LaceCodecModel
    options: Options
    aligned: bool

    def audio_ids(self, name: str, audio: Any, ids: Sequences | None, rate: int | None) -> list[list[int]] | None:
        """The model's ids for each clip of the argument `name`, or for each sequence of flat ids in its place."""
        if audio is not None and ids is not None:
            raise ValueError(f"Give {name} or {name}_ids, not both.")
        if audio is None and ids is None:
            return None
        sequences = list(map(self._encode, self._clips(audio, rate))) if ids is None else as_sequences(ids)
        for index, sequence in enumerate(sequences):
            self.vocabulary.layout.check(sequence.numpy(force=True), f"Item {index} of {name}_ids")
        return [(sequence + self.vocabulary.offset).tolist() for sequence in sequences]

    def examples(
        self, text: Any, speech: list[list[int]] | None, voices: list[list[int]] | None, has_labels: bool
    ) -> list[Example]:
        """One example for each text or clip. `speech` and `voices` are from `audio_ids`."""
        if has_labels and speech is None:
            raise ValueError("Labels need the speech. Give audio or audio_ids.")
        texts = [""] * len(speech or voices or ()) if text is None else [text] if isinstance(text, str) else list(text)
        if not texts or not all(isinstance(each, str) for each in texts):
            raise ValueError("text must be a string or a list of strings. Speech goes in audio or audio_ids.")
        if speech is not None and len(speech) != len(texts):
            raise ValueError(f"There are {len(speech)} clips for {len(texts)} texts. Give one for each.")
        if voices is not None and len(voices) not in (1, len(texts)):
            raise ValueError(f"There are {len(voices)} voices for {len(texts)} texts. Give one, or one for each.")
        prompts = map(self._prompt, texts, (voices or [[]]) * len(texts))
        end = self.vocabulary.end if has_labels else None
        return [example(prompt, ids, end) for prompt, ids in zip(prompts, speech or [[]] * len(texts), strict=True)]

    def example_of_row(self, row: Mapping[str, Any]) -> Example:
        """An example to train on, from a row of a token set or of `load_speech`, or one that was made before."""
        if _is_made(row):
            return self._checked(unpad(row), row)
        if list(row) == ["input_ids"]:
            raise ValueError(
                "These rows have input_ids and no text, which Trainer removes as an unused column. "
                "Train on rows.map(processor), or set remove_unused_columns=False."
            )
        if row.get("fingerprint") not in (None, *self._fingerprints):
            raise ValueError("These rows were made with another codec than this processor's.")
        ids = row.get("audio_ids", row.get("input_ids"))
        rate = row.get("sampling_rate")
        speech = self.audio_ids("audio", row.get("audio") if ids is None else None, ids, rate)
        if speech is None:
            raise ValueError(f"A row needs audio, or the input_ids of `lace tokenize --flat`. It has {', '.join(row)}.")
        text = row.get("text_normalized") or row.get("text")
        if ids is None and "text_normalized" not in row and (unread := _unread_columns(row)):
            raise ValueError(
                f"The column {unread[0]} would be ignored. Pass the rows through lace_hf.load_speech first."
            )
        voice = self.audio_ids("voice", _voice_of(row), row.get("voice_ids"), rate)
        return self.examples(text, speech, voice, has_labels=True)[0]

    def columns(self, rows: Mapping[str, Any]) -> Mapping[str, Any]:
        """The new columns for a row of `Dataset.map`, or for a batch of them."""
        if _is_made(rows):
            raise ValueError("These rows have been through a processor already. Map the rows that they were made from.")
        if not _is_batch(rows):
            return self.example_of_row(rows)
        split = (dict(zip(rows, cells, strict=True)) for cells in zip(*(rows[name] for name in rows), strict=True))
        return stack(list(map(self.example_of_row, split)), pad_id=None)

    def _checked(self, made: Example, row: Mapping[str, Any]) -> Example:
        if self.vocabulary.speech_marker not in made["input_ids"]:
            raise ValueError("These rows were not made by this processor. Map the token set's own rows with it.")
        has_voice = _voice_of(row) is not None or row.get("voice_ids") is not None
        if has_voice and self.vocabulary.voice_marker not in made["input_ids"]:
            raise ValueError("These rows got their voice after they were mapped. Add it before.")
        return made

    @cached_property
    def _fingerprints(self) -> list[str]:
        return self.codec.fingerprints()

    @cached_property
    def _opening(self) -> list[int]:
        return opening_ids(self.tokenizer)

    def _prompt(self, text: str, voice: list[int]) -> list[int]:
        # The voice comes first, so that a server can cache it for many texts.
        marked = [self.vocabulary.voice_marker, *voice] if voice else []
        return [*self._opening, *marked, *text_ids(self.tokenizer, text), self.vocabulary.speech_marker]

    def _clips(self, audio: Any, rate: int | None) -> list[Samples]:
        """`(samples,)` at the codec's rate for each file or clip."""
        own_rate = self.codec.config.sampling_rate
        if isinstance(audio, Mapping) and audio.get("array") is not None:
            return self._clips(audio["array"], audio.get("sampling_rate", rate))
        if isinstance(audio, Mapping) and "bytes" not in audio:
            return self._clips({"bytes": None, **audio}, rate)
        if isinstance(audio, _FILE):
            return self._clips(read_mono(audio, own_rate), own_rate)  # type: ignore[arg-type]
        if isinstance(audio, Sequence) and any(isinstance(each, _FILE) for each in audio):
            return [clip for each in audio for clip in self._clips(each, rate)]
        if rate is None:
            raise ValueError("Pass the sampling_rate of the clips.")
        batch = LaceFeatureExtractor(rate)(audio, sampling_rate=rate)
        clips = zip(batch["input_values"], batch["padding_mask"].sum(-1), strict=True)
        return [soxr.resample(clip[0, :length], rate, own_rate) for clip, length in clips]

    def _encode(self, clip: Samples) -> torch.Tensor:
        if os.getpid() != _IMPORTED_BY:
            torch.set_num_threads(1)  # In a forked worker, the parent's pool of threads is gone, and using it hangs.
        tokens = self.codec.encode(torch.from_numpy(clip)[None, None], options=self.options)
        return flatten_tokens(union_align(tokens) if self.aligned else tokens, self.codec.config.codebook_size)[0]


def _is_made(row: Mapping[str, Any]) -> bool:
    return "labels" in row or "attention_mask" in row


def _voice_of(row: Mapping[str, Any]) -> Any:
    """A table leaves the cell empty where there is none."""
    return None if isinstance(voice := row.get("voice"), str) and not voice else voice


def _unread_columns(row: Mapping[str, Any]) -> list[str]:
    """Those that `load_speech` would take for the text or the span of a row's audio."""
    from ..data.columns import names_for, plain

    roles = ["start", "end", "channel", *([] if "text" in row else ["text"])]
    return [name for name in row if any(plain(name) in names_for(role, {}) for role in roles)]


def _is_batch(rows: Mapping[str, Any]) -> bool:
    """In a batch, the speech is a list of sequences or of files. In one row, it is a file or a list of numbers."""
    speech = next((rows[name] for name in ("audio_ids", "input_ids", "audio") if name in rows), None)
    return isinstance(speech, list) and bool(speech) and not isinstance(speech[0], Number)
