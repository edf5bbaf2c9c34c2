"""Conversations in transformers' chat format, with audio in any turn, through the model's own template."""

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from ..quantization.segments import Ints
from .audio_ids import AudioEncoder
from .vocabulary import BREAK, TextEncoder

NO_LOSS = -100

Example = dict[str, list[int]]
"""`input_ids` and `attention_mask`, and for training `labels`, with no padding."""
Conversation = Sequence[Mapping[str, Any]]

# Noncharacters, which pass through a template and show where it put something.
_START = "\ufdd1"
_STOP = "\ufdd2"
_AUDIO = "\ufdd3"
_MARKS = re.compile(f"[{BREAK}-{_AUDIO}]")
_AUDIO_FIELDS = ("audio", "path", "ids")
_SPAN_FIELDS = ("start", "end", "channel")


@dataclass(frozen=True)
class ChatEncoder:
    """Each message's content becomes one string, so a template that knows only of text will do."""

    text: TextEncoder
    audio: AudioEncoder

    def render(self, conversation: Conversation, rate: int | None, settings: Mapping[str, Any], marks: bool) -> str:
        """The template's text. A user's text is escaped, and with `marks`, the assistant's is between two of them."""
        if not conversation or not all(isinstance(each, Mapping) and "role" in each for each in conversation):
            raise ValueError('A conversation is a list of messages, such as {"role": "user", "content": "Hello."}.')
        messages = []
        for message in conversation:
            content = self._content(message.get("content"), rate)
            if marks and message["role"] == "assistant":
                content = re.sub(r"(?s)\A(\s*)(.*?)(\s*)\Z", rf"\1{_START}\2{_STOP}\3", content)
            # A data set fills the fields that a message lacks with None.
            messages.append({name: each for name, each in message.items() if each is not None} | {"content": content})
        return str(self.text.tokenizer.apply_chat_template(messages, tokenize=False, **settings))

    def prompt(self, conversation: Conversation, rate: int | None, settings: Mapping[str, Any]) -> str:
        """For a server, which tokenizes it. A zero-width space keeps a user's text from being a token there."""
        return self.render(conversation, rate, settings, marks=False).replace(BREAK, "\u200b")

    def example(
        self, conversation: Conversation, rate: int | None, settings: Mapping[str, Any], has_labels: bool
    ) -> Example:
        """The loss is on what the assistant says, and on the token that ends each of its turns."""
        pieces = re.split(f"([{_START}{_STOP}])", self.render(conversation, rate, settings, has_labels))
        text = "".join(pieces[::2])
        ids, places = self.text.encode(text)
        example = {"input_ids": ids, "attention_mask": [1] * len(ids)}
        if not has_labels:
            return example

        marks = pieces[1::2]
        if not any(message["role"] == "assistant" for message in conversation):
            raise ValueError("Labels need a turn of the assistant.")
        if not marks or marks != [_START, _STOP] * (len(marks) // 2):
            raise ValueError("The chat template rewrites the assistant's content, so its labels cannot be placed.")
        ending = re.compile(rf"\s*(?:{'|'.join(map(re.escape, self.text.special.values()))})|")
        has_loss = np.zeros(len(text) + 1, bool)
        for start, stop in np.cumsum(list(map(len, pieces[:-1:2]))).reshape(-1, 2).tolist():
            has_loss[start : ending.match(text, stop).end()] = True  # type: ignore[union-attr]
        return example | {"labels": np.where(has_loss[places], ids, NO_LOSS).tolist()}

    def _content(self, content: Any, rate: int | None) -> str:
        parts = [{"type": "text", "text": content or ""}] if content is None or isinstance(content, str) else content
        if not isinstance(parts, Sequence) or not all(isinstance(part, Mapping) for part in parts):
            raise ValueError('A content is a string, or a list of parts such as {"type": "audio", "path": "a.wav"}.')
        pieces = []
        # Texts in a row are escaped as one, since together they may spell a token.
        for kind, group in itertools.groupby(parts, lambda part: part.get("type")):
            if kind == "text":
                pieces.append(self.text.escaped(_MARKS.sub("", "".join(map(_text_of, group)))))
            elif kind == "audio":
                pieces += [self._spelled(part, rate) for part in group]
            else:
                raise ValueError(f'A part of a message has the type "text" or "audio", not {kind!r}.')
        return "".join(pieces)

    def _spelled(self, part: Mapping[str, Any], rate: int | None) -> str:
        given = [name for name in _AUDIO_FIELDS if part.get(name) is not None]
        if len(given) != 1:
            raise ValueError(f"An audio part has exactly one of {', '.join(_AUDIO_FIELDS)}. It has {', '.join(part)}.")
        value = part[given[0]]
        span = {name: part[name] for name in _SPAN_FIELDS if part.get(name) is not None}
        if span and given != ["path"]:
            raise ValueError(f"Only an audio part with a path takes {', '.join(span)}.")
        if given == ["ids"]:
            clips = [self._checked_ids(value)]
        else:
            source = _cell(value, **span) if given == ["path"] else value
            clips = self.audio.ids("audio", source, None, part.get("sampling_rate") or rate) or []
        if len(clips) != 1:
            raise ValueError(f"An audio part is one clip, as (samples,), and this one has {len(clips)} rows.")
        return "".join(self.text.tokenizer.convert_ids_to_tokens([self.audio.vocabulary.speech_marker, *clips[0]]))

    def _checked_ids(self, value: Any) -> list[int]:
        vocabulary = self.audio.vocabulary
        ids = np.asarray(value.tolist() if hasattr(value, "tolist") else value)
        if not ids.size:
            raise ValueError("An audio part has no ids, so its encoder heard nothing. Leave the part out.")
        if ids.ndim != 1 or ids.dtype.kind not in "iu" or not vocabulary.is_audio(ids).all():
            raise ValueError(
                f"The ids of an audio part are all that one processor.live_encoder() gave, from {vocabulary.offset} to "
                f"{vocabulary.speech_marker - 1}. To those of a token set, add processor.vocabulary.offset."
            )
        vocabulary.layout.check(ids - vocabulary.offset, "An audio part, which needs a live encoder of its own,")
        return list(ids.tolist())


def _cell(path: Any, start: float = 0, end: float | None = None, channel: int | None = None) -> dict[str, Any]:
    """A span of a file, as `load_speech` gives it."""
    return {"path": os.fspath(path), "start": start, "end": end, "channels": None if channel is None else [channel]}


def _text_of(part: Mapping[str, Any]) -> str:
    if not isinstance(text := part.get("text"), str):
        raise ValueError(f'A part of the type "text" needs a string as its "text", not {type(text).__name__}.')
    return text


def _between_contents(tokenizer: PreTrainedTokenizerBase, *roles: str, **settings: Any) -> list[str]:
    """What the template writes before, between and after such messages. Nothing if it has no place for them."""
    if tokenizer.chat_template is None:
        return []
    messages = [{"role": role, "content": _START} for role in roles]
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, **settings)).split(_START)
    except TemplateError:
        return []


def end_of_turn(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """The special token with which the template ends the assistant's turn, if there is one."""
    after = "".join(_between_contents(tokenizer, "user", "assistant")[2:]).strip()
    first = tokenizer(after, add_special_tokens=False)["input_ids"][:1]
    return first[0] if first and first[0] in TextEncoder(tokenizer).special else None


def split_turns(ids: Ints, text: TextEncoder, audio: AudioEncoder) -> list[tuple[str, Ints]]:
    """The text of each turn in a model's `(ids,)`, without the template's own words, and its audio ids and markers."""
    vocabulary = audio.vocabulary
    tokenizer = text.tokenizer
    added = range(vocabulary.added.start, vocabulary.added.stop)
    speech = []
    decoded = ""
    groups = itertools.groupby(ids.tolist(), lambda each: _AUDIO if each in added else text.special.get(each))
    for kind, group in groups:
        run = list(group)
        if kind == _AUDIO:
            speech.append(run)
        decoded += kind or text.escaped(_MARKS.sub("", str(tokenizer.decode(run))))

    separator, opening = _turn_patterns(tokenizer, vocabulary.ends)
    special = "|".join(map(re.escape, text.special.values()))
    pieces = ["", *re.split(f"({separator})", decoded)]
    runs = iter(speech)
    turns = []
    for before, turn in zip(pieces[::2], pieces[1::2], strict=True):
        own = [each for run in itertools.islice(runs, turn.count(_AUDIO)) for each in run]
        spaced = re.sub(rf"\s*{_AUDIO}\s*", " ", turn)
        words = _MARKS.sub("", re.sub(special, "", spaced)).strip()
        if words or own or (before and re.fullmatch(opening, before)):
            turns.append((words, np.array(own, np.int64)))
    return turns


def _turn_patterns(tokenizer: PreTrainedTokenizerBase, ends: list[int]) -> tuple[str, str]:
    """Regular expressions for all that the template writes around turns, and for what it writes before an answer."""
    chat = ("user", "assistant", "user", "assistant")
    prompted = _between_contents(tokenizer, "user", add_generation_prompt=True)
    unthinking = _between_contents(tokenizer, "user", add_generation_prompt=True, enable_thinking=False)
    separators = _between_contents(tokenizer, *chat) + _between_contents(tokenizer, "system", *chat)
    separators += [*prompted, *unthinking, *tokenizer.convert_ids_to_tokens(ends)]

    def any_of(texts: list[str]) -> str:
        # Tokenizers differ in the spaces that they give back beside a special token.
        patterns = {r"\s*".join(map(re.escape, each.split())) for each in texts}
        return "|".join(sorted(filter(None, patterns), key=len, reverse=True))

    return any_of(separators), any_of(prompted[1:] + unthinking[1:])
