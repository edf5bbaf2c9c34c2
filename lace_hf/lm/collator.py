"""Texts, clips and the rows of a data set to a language model's examples, and those to a batch."""

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np

from ..codec.fingerprint import coding_of
from .chat import NO_LOSS, ChatEncoder, Example
from .models import CUT_OFF, looks_unmapped

Row = Mapping[str, Any]
Clips = list[list[int]] | None


def examples_of(encoder: ChatEncoder, text: Any, speech: Clips, voices: Clips, has_labels: bool) -> list[Example]:
    """One example for each text or clip, with no chat template. `speech` and `voices` are the model's ids."""
    if has_labels and speech is None:
        raise ValueError("Labels need the speech. Give audio or audio_ids.")
    if text is None:
        text = [""] * len(speech or voices or ())
    texts = [text] if isinstance(text, str) else list(text)
    if not texts or not all(isinstance(each, str) for each in texts):
        raise ValueError("text must be a string or a list of strings. Speech goes in audio or audio_ids.")
    if speech is not None and len(speech) != len(texts):
        raise ValueError(f"There are {len(speech)} clips for {len(texts)} texts. Give one for each.")
    if voices is not None and len(voices) not in (1, len(texts)):
        raise ValueError(f"There are {len(voices)} voices for {len(texts)} texts. Give one, or one for each.")
    items = zip(texts, speech or [[]] * len(texts), (voices or [[]]) * len(texts), strict=False)
    return [_example(encoder, *item, has_labels) for item in items]


def _example(encoder: ChatEncoder, text: str, speech: list[int], voice: list[int], has_labels: bool) -> Example:
    vocabulary = encoder.audio.vocabulary
    # The voice comes first, so that a server can cache it for many texts.
    marked = [vocabulary.voice_marker, *voice] if voice else []
    prompt = [*encoder.text.opening(), *marked, *encoder.text.ids(text), vocabulary.speech_marker]
    said = [*speech, vocabulary.end] if has_labels else speech
    labels = {"labels": [NO_LOSS] * len(prompt) + said} if has_labels else {}
    return {"input_ids": prompt + said, "attention_mask": [1] * (len(prompt) + len(said))} | labels


def example_of_row(encoder: ChatEncoder, row: Row) -> Example:
    """An example to train on, from a row of a token set, of `load_speech` or with `messages`."""
    audio = encoder.audio
    rate = row.get("sampling_rate")
    if row.get("messages") is not None:
        return encoder.example(row["messages"], rate, {}, has_labels=True)
    if list(row) == ["input_ids"]:
        raise ValueError(
            "These rows have input_ids and no text, which Trainer removes as an unused column. "
            "Train on rows.map(processor), or set remove_unused_columns=False."
        )
    _check_origin(encoder, row)
    ids = row.get("audio_ids", row.get("input_ids"))
    speech = audio.ids("audio", row.get("audio") if ids is None else None, ids, rate)
    if speech is None:
        raise ValueError(
            f"A row needs audio, messages, or the input_ids of `lace tokenize --flat`. It has {', '.join(row)}."
        )
    if "text_normalized" not in row and (unread := _unread_columns(row, has_audio=ids is None)):
        raise ValueError(
            f"The column {unread[0]} would be ignored. Name the text's column text, "
            "or pass rows of audio through lace_hf.load_speech first."
        )
    voice = audio.ids("voice", _voice_of(row), row.get("voice_ids"), rate)
    return examples_of(encoder, row.get("text_normalized") or row.get("text"), speech, voice, has_labels=True)[0]


def _check_origin(encoder: ChatEncoder, row: Row) -> None:
    """A token set's row says what made it."""
    audio = encoder.audio
    if row.get("fingerprint") is None:
        return
    if row["fingerprint"] not in audio.fingerprints:
        raise ValueError("These rows were made with another codec than this processor's.")
    own = coding_of(audio.options, audio.aligned, audio.chunk_seconds, audio.channels)
    if row.get("coding") not in (None, own):
        raise ValueError(
            "These rows were made with other options, chunks or channels than this processor's. "
            "Make it with LaceLMProcessor.from_token_set."
        )


def _voice_of(row: Row) -> Any:
    """A table leaves the cell empty where there is none."""
    return None if isinstance(voice := row.get("voice"), str) and not voice else voice


def _unread_columns(row: Row, has_audio: bool) -> list[str]:
    """Those that `load_speech` would take for the text or the span of a row's audio."""
    from ..data.columns import names_for, plain

    roles = ["start", "end", "channel"] * has_audio + ["text"] * ("text" not in row)
    return [name for name in row if any(plain(name) in names_for(role, {}) for role in roles)]


def new_columns(encoder: ChatEncoder, rows: Row) -> Mapping[str, Any]:
    """Those for a row of `Dataset.map`, or for a batch of them."""
    if _is_example(rows):
        raise ValueError("These rows have been through a processor already. Map the rows that they were made from.")
    if not _is_batch(rows):
        return example_of_row(encoder, rows)
    split = (dict(zip(rows, cells, strict=True)) for cells in zip(*(rows[name] for name in rows), strict=True))
    return stack([example_of_row(encoder, row) for row in split], pad_id=None)


def _is_batch(rows: Row) -> bool:
    """In a batch, these columns are lists of what they are in one row."""
    if rows.get("messages"):
        return not isinstance(rows["messages"][0], Mapping)
    speech = next((rows[name] for name in ("audio_ids", "input_ids", "audio") if name in rows), None)
    return isinstance(speech, list) and bool(speech) and not isinstance(speech[0], Number)


def _is_example(row: Row) -> bool:
    return "labels" in row or "attention_mask" in row


def to_collate(encoder: ChatEncoder, row: Row) -> Example:
    """The example that a row holds already, or else a new one."""
    if not _is_example(row):
        return example_of_row(encoder, row)
    # It may have been stored from a batch, with padding.
    columns = {name: np.ravel(row[name]) for name in ("input_ids", "attention_mask", "labels") if name in row}
    mask = columns.setdefault("attention_mask", np.ones_like(columns["input_ids"]))
    ids = columns["input_ids"][mask[: len(columns["input_ids"])] != 0]
    vocabulary = encoder.audio.vocabulary
    if not np.isin(ids, [vocabulary.speech_marker, *vocabulary.ends]).any() or looks_unmapped(ids, vocabulary):
        raise ValueError("These rows were not made by this processor. Map the token set's own rows with it.")
    if len(mask) > len(columns["input_ids"]) or ("labels" in row and len(vocabulary.open_speech(ids)) > 1):
        raise ValueError(CUT_OFF)
    has_voice = _voice_of(row) is not None or row.get("voice_ids") is not None
    if has_voice and vocabulary.voice_marker not in ids:
        raise ValueError("These rows got their voice after they were mapped. Add it before.")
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
