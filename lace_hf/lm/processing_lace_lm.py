"""Text and speech to the ids of any causal language model, and its ids back to audio."""

import copy
import os
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoTokenizer,
    BatchFeature,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
    TensorType,
)

from ..codec.flat_ids import IDS_VERSION, FlatIds, Sequences
from ..codec.loading import load_codec, load_named_codec
from ..codec.modeling_lace_codec import LaceCodecModel
from ..codec.outputs import own_names
from ..hub.auto import InstalledCode, auto_map, write_loader
from ..migrations import FLAT_IDS_UPGRADE
from ..quantization.options import Options
from ..quantization.resolution import from_record
from .collator import IdEncoder, stack
from .streamer import AudioStreamer, Generated, IdDecoder, LiveIdDecoder, SpeechLogitsProcessor, check_size
from .vocabulary import Vocabulary, add_embeddings, codeword_directions, vocab_size

_CODEC_FOLDER = "codec"
_HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "token")
# The field of a model's config that says which audio ids it has.
_MARK = "lace_audio_ids"
_LONGEST_WITHOUT_POSITIONS = 8192


class LaceLMConfig(PreTrainedConfig):
    """No model has this config. `AutoProcessor` finds a processor by name only if it is registered under one."""


class LaceLMProcessor(InstalledCode, ProcessorMixin):
    """Makes any causal language model speak. Build it with `from_codec` or `from_token_set`.

    Attributes:
        tokenizer: The text's tokenizer, with a plain token for each flat id.
        codec: The model that turns audio into tokens and back. Move it with `processor.codec.to(device)`.
        options: What it encodes with.
        aligned: Whether the tokens are union-aligned before they are flattened.
    """

    tokenizer: PreTrainedTokenizerBase

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, codec: LaceCodecModel, options: Options, aligned: bool = False
    ) -> None:
        super().__init__(tokenizer)
        self.codec = codec
        self.options = options
        self.aligned = aligned
        layout = FlatIds(codec.config.codebook_size, options.num_quantizers, options.max_duration)
        self.vocabulary = Vocabulary.add_to(tokenizer, layout)
        self._encoder = IdEncoder(tokenizer, self.vocabulary, codec, options, aligned)
        self._decoder = IdDecoder(tokenizer, self.vocabulary, codec)

    @classmethod
    def from_codec(
        cls, codec: LaceCodecModel | str | os.PathLike[str], tokenizer: PreTrainedTokenizerBase | str, **options: Any
    ) -> "LaceLMProcessor":
        """A processor that encodes with `LaceCodecModel.encode`'s options.

        Args:
            codec: A model, or a name for `load_codec`.
            tokenizer: That of the language model, or its name. The processor adds its tokens to a copy.
        """
        codec = codec if isinstance(codec, LaceCodecModel) else load_codec(codec)
        return cls(_own_tokenizer(tokenizer), codec, codec.config.options(**own_names(options)))

    @classmethod
    def from_token_set(
        cls,
        folder: str | os.PathLike[str],
        tokenizer: PreTrainedTokenizerBase | str,
        codec: LaceCodecModel | str | os.PathLike[str] | None = None,
    ) -> "LaceLMProcessor":
        """A processor with the codec and the options of a set from `lace tokenize --flat`.

        The `codec` is needed only if the set was made with a local one.
        """
        from ..data.token_folder import finished_record

        record = finished_record(Path(folder))
        if record["ids_version"] is None:
            raise ValueError(f"{folder} has no flat ids. Make a set with `lace tokenize DATA FOLDER --flat`.")
        _check_version(record["ids_version"], folder)
        if not isinstance(codec, LaceCodecModel):
            codec = load_named_codec(record["codec"], str(folder)) if codec is None else load_codec(codec)
        if record["fingerprint"] not in codec.fingerprints():
            raise ValueError(f"{folder} was made with another codec than this one.")
        return cls(_own_tokenizer(tokenizer), codec, from_record(record["options"]), record["aligned"])

    @property
    def sampling_rate(self) -> int:
        """That of the audio that it gives, in samples per second."""
        return self.codec.config.sampling_rate

    def resize_model(self, model: PreTrainedModel) -> PreTrainedModel:
        """Add the audio ids to a model's vocabulary, and have it generate until the speech ends. Return the model.

        A model that has these ids already keeps its weights.
        """
        # A saved model with a row for every id was resized by hand, and may have been trained since.
        has_rows = self._has_own_ids(model) or (model.name_or_path and vocab_size(model) >= self.vocabulary.added.stop)
        if not has_rows:
            add_embeddings(model, self.vocabulary, codeword_directions(self.codec, self.vocabulary))
        if vocab_size(model) < len(self.tokenizer):  # The user has added tokens after ours.
            model.resize_token_embeddings(len(self.tokenizer))
        if not self._has_own_ids(model):
            setattr(model.config, _MARK, self._identity())
            # A text model's limit, which is 20 by default, would cut the speech short.
            model.generation_config.update(**self._ending(model), max_new_tokens=None)
        return model

    def __call__(  # type: ignore[override]
        self,
        text: Any = None,
        audio: Any = None,
        sampling_rate: int | None = None,
        *,
        audio_ids: Sequences | None = None,
        voice: Any = None,
        voice_ids: Sequences | None = None,
        output_labels: bool | None = None,
        padding: bool = True,
        return_tensors: str | TensorType = "pt",
    ) -> BatchFeature:
        """Make a batch to train on, or to generate from.

        Args:
            text: What is said: one text or a list. Or rows of a data set, as `Dataset.map` and `Trainer` pass them.
            audio: The speech: a file or a `(samples,)` clip, or a list of them. Without labels, the model continues it.
            sampling_rate: That of the clips that are not files.
            audio_ids: The speech as flat ids, such as a token set's `input_ids`.
            voice, voice_ids: The voice to speak in, in the same two forms: one for all, or one for each.
            output_labels: End each sequence, and add `labels` for the speech.
            padding: Without it, the result has lists of different lengths, and no tensors.

        Returns:
            `input_ids` and `attention_mask`, and perhaps `labels`, each `(batch, ids)`.
        """
        are_rows = isinstance(text, list | tuple) and bool(text) and isinstance(text[0], Mapping)
        has_keywords = output_labels is False or any(each is not None for each in (audio, audio_ids, voice, voice_ids))
        if has_keywords and (are_rows or isinstance(text, Mapping)):
            raise ValueError("Rows always get labels, and take their speech and their voice from their own columns.")
        if isinstance(text, Mapping):
            return BatchFeature(dict(self._encoder.columns(text)))
        if are_rows:
            examples = list(map(self._encoder.example_of_row, text))
        else:
            speech = self._encoder.audio_ids("audio", audio, audio_ids, sampling_rate)
            voices = self._encoder.audio_ids("voice", voice, voice_ids, sampling_rate)
            examples = self._encoder.examples(text, speech, voices, bool(output_labels))
        columns = stack(examples, self.tokenizer.pad_token_id if padding else None)
        return BatchFeature(columns, tensor_type=return_tensors if padding else None)

    def logits_processor(self) -> SpeechLogitsProcessor:
        """For `generate`: it allows only ids that make speech, and the end."""
        return SpeechLogitsProcessor(self.vocabulary)

    def batch_decode(self, ids: Generated) -> list[torch.Tensor]:
        """`(samples,)` on the CPU for each sequence, with or without its prompt. A server's text decodes too."""
        return list(map(self._decoder.decode, self._decoder.sequences(ids)))

    def decode(self, ids: Generated) -> torch.Tensor:
        """`batch_decode` for one sequence."""
        return self._decoder.decode(self._decoder.sequence(ids))

    def live_decoder(self, chunk_seconds: float | None = None) -> LiveIdDecoder:
        """A decoder for one stream of ids, with `push` and `flush`.

        Args:
            chunk_seconds: The audio to decode at a time. By default, a causal codec gives each frame as soon as it is
                complete, and any other takes 0.32 s.
        """
        return LiveIdDecoder(self._decoder, chunk_seconds)

    def streamer(self, chunk_seconds: float | None = None, timeout: float | None = None) -> AudioStreamer:
        """For one call of `generate`: an iterator of `(samples,)`. It waits up to `timeout` seconds for each id."""
        return AudioStreamer(self._decoder, chunk_seconds, timeout)

    def stream(
        self,
        model: Any,
        prompt: Mapping[str, Any] | None = None,
        *,
        chunk_seconds: float | None = None,
        **settings: Any,
    ) -> Iterator[torch.Tensor]:
        """Run `model.generate(**prompt, **settings)` in a thread, and yield `(samples,)` as they come.

        Its errors are raised here, and leaving the loop stops it.
        """
        check_size(vocab_size(model), self.vocabulary)
        # An adapter is saved without the generation config, and without the note of its ids.
        inputs = {} if self._has_own_ids(model) else self._ending(model)
        inputs |= {"max_length": None} if "max_new_tokens" in settings else {}
        inputs |= {**(prompt or {}), **settings}
        streamer = self.streamer(chunk_seconds)
        is_left = threading.Event()
        inputs = {name: each.to(model.device) if torch.is_tensor(each) else each for name, each in inputs.items()}
        inputs["logits_processor"] = [*inputs.get("logits_processor", ()), self.logits_processor()]
        inputs["stopping_criteria"] = [*inputs.get("stopping_criteria", ()), lambda *_, **__: is_left.is_set()]
        with ThreadPoolExecutor(1) as thread:
            job = thread.submit(model.generate, **inputs, streamer=streamer)
            job.add_done_callback(lambda _: streamer.end())
            try:
                yield from streamer
            finally:
                is_left.set()
                job.result()

    def to_dict(self) -> dict[str, Any]:
        """The fields that are saved, with the `auto_map` that `AutoProcessor` looks for."""
        name = type(self).__name__
        fields = {"options": asdict(self.options), "aligned": self.aligned, "processor_class": name}
        return self._identity() | fields | {"auto_map": auto_map({"AutoProcessor": name})}

    def save_pretrained(self, save_directory: str | os.PathLike[str], push_to_hub: bool = False, **kwargs: Any) -> Any:
        """Save the tokenizer, the settings and the codec, which goes in a folder of its own beside the model."""
        self.codec.save_pretrained(Path(save_directory, _CODEC_FOLDER))
        write_loader(save_directory, type(self).__name__)
        return super().save_pretrained(os.fspath(save_directory), push_to_hub, **kwargs)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, **kwargs: Any) -> "LaceLMProcessor":  # type: ignore[override]
        """Load what `save_pretrained` saved, from a folder or the Hub."""
        name = pretrained_model_name_or_path
        subfolder = kwargs.get("subfolder") or ""
        hub = {key: kwargs[key] for key in _HUB_ARGUMENTS if key in kwargs}
        saved, _ = cls.get_processor_dict(name, subfolder=subfolder, **hub)
        if saved.get("processor_class") != cls.__name__:
            raise ValueError(f"{name} holds no {cls.__name__}. Make one with {cls.__name__}.from_codec.")
        _check_version(saved["ids_version"], name)
        tokenizer = AutoTokenizer.from_pretrained(
            name, subfolder=subfolder, trust_remote_code=kwargs.get("trust_remote_code"), **hub
        )
        codec = LaceCodecModel.from_pretrained(name, subfolder=Path(subfolder, _CODEC_FOLDER).as_posix(), **hub)
        processor = cls(tokenizer, codec, from_record(saved["options"]), saved["aligned"])
        if not processor._is_own(saved):
            raise ValueError(f"The tokenizer or the codec in {name} is not the one that its processor was saved with.")
        return processor

    def __repr__(self) -> str:
        # transformers would list the thousands of added tokens.
        return f"{type(self).__name__} {self.to_json_string()}"

    def _ending(self, model: PreTrainedModel) -> dict[str, Any]:
        """The settings of `generate` that go on until the speech ends, or the context is full."""
        context = getattr(model.config.get_text_config(), "max_position_embeddings", _LONGEST_WITHOUT_POSITIONS)
        return {"eos_token_id": self.vocabulary.end, "pad_token_id": self.tokenizer.pad_token_id, "max_length": context}

    def _identity(self) -> dict[str, Any]:
        """All that decides what an id means."""
        ids = {"ids_version": IDS_VERSION, "offset": self.vocabulary.offset, **asdict(self.vocabulary.layout)}
        return ids | {"fingerprint": self.codec.fingerprint()}

    def _is_own(self, saved: Mapping[str, Any]) -> bool:
        own = self._identity() | {"fingerprint": saved["fingerprint"]}
        return saved["fingerprint"] in self.codec.fingerprints() and own.items() <= saved.items()

    def _has_own_ids(self, model: PreTrainedModel) -> bool:
        """Whether `resize_model` has prepared a model. It is an error if that was for other ids."""
        if (mark := getattr(model.config, _MARK, None)) and not self._is_own(mark):
            raise ValueError(
                "This model has the audio ids of another codec, tokenizer or number of layers. "
                "Load the processor that was saved with it, with AutoProcessor.from_pretrained."
            )
        return bool(mark)


def _own_tokenizer(tokenizer: PreTrainedTokenizerBase | str) -> PreTrainedTokenizerBase:
    is_name = isinstance(tokenizer, str | os.PathLike)
    return AutoTokenizer.from_pretrained(tokenizer) if is_name else copy.deepcopy(tokenizer)  # type: ignore[return-value]


def _check_version(version: int, owner: object) -> None:
    if version != IDS_VERSION:
        advice = FLAT_IDS_UPGRADE if version < IDS_VERSION else "They need a newer lace-hf."
        raise ValueError(f"{owner} has flat ids of version {version}, and not {IDS_VERSION}. {advice}")
