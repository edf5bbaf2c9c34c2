"""Text and speech to the ids of any causal language model, and its ids back to audio."""

import copy
import filecmp
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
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
from transformers.utils import SAFE_WEIGHTS_NAME

from ..codec.configuration_lace_codec import LaceCodecConfig
from ..codec.defaults import chunk_frames, stream_options, whole_frames
from ..codec.feature_extraction_lace import LaceFeatureExtractor
from ..codec.flat_ids import IDS_VERSION, FlatIds, Sequences
from ..codec.loading import load_codec, load_named_codec
from ..codec.modeling_lace_codec import LaceCodecModel
from ..codec.outputs import own_names
from ..hub.auto import InstalledCode, auto_map, write_loader
from ..migrations import FLAT_IDS_UPGRADE, upgrade_lm_processor
from ..quantization.options import Options, check_count
from ..quantization.resolution import from_record
from . import collator, models
from .audio_ids import AudioEncoder, LiveIdEncoder, use_one_thread_if_forked
from .chat import ChatEncoder, Example, end_of_turn, split_turns
from .streamer import Generated, IdDecoder, IdStreamer, LiveIdDecoder, SpeechLogitsProcessor, report_cut_off
from .vocabulary import TextEncoder, Vocabulary

_CODEC_FOLDER = "codec"
_HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "token")
# The field of a model's config that says which audio ids it has.
_MARK = "lace_audio_ids"
_FIXED = ("tokenizer", "codec", "options", "aligned", "chunk_seconds", "channels", "vocabulary")


class LaceLMConfig(PreTrainedConfig):
    """No model has this config. `AutoProcessor` finds a processor by name only if it is registered under one."""


class LaceLMProcessor(InstalledCode, ProcessorMixin):
    """Makes any causal language model hear and speak. Build it with `from_codec` or `from_token_set`.

    Its attributes decide what the ids mean, so they cannot be assigned.

    Attributes:
        tokenizer: The text's tokenizer, with a plain token for each flat id.
        codec: The model that turns audio into tokens and back. Move it with `processor.codec.to(device)`.
        options: What it encodes with.
        aligned: Whether the tokens are union-aligned before they are flattened.
        chunk_seconds: The length of the chunks in which it codes all audio, as a stream is coded. None is whole clips.
        channels: With more than one, audio is `(channels, samples)`, and all of them share one sequence.
    """

    tokenizer: PreTrainedTokenizerBase

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        codec: LaceCodecModel,
        options: Options,
        aligned: bool = False,
        chunk_seconds: float | None = None,
        channels: int = 1,
    ) -> None:
        super().__init__(tokenizer)
        check_count("channels", channels)
        self.codec = codec
        self.options = options
        self.aligned = aligned
        self.chunk_seconds = whole_frames(chunk_seconds, codec.config)
        self.channels = channels
        layout = FlatIds(codec.config.codebook_size, channels * options.num_quantizers, options.max_duration)
        self.vocabulary = Vocabulary.add_to(tokenizer, layout, end_of_turn(tokenizer))
        audio = AudioEncoder(self.vocabulary, codec, options, aligned, self.chunk_seconds, channels)
        self._encoder = ChatEncoder(TextEncoder(tokenizer), audio)
        self._decoder = IdDecoder(tokenizer, self.vocabulary, codec, channels)

    @classmethod
    def from_codec(
        cls,
        codec: LaceCodecModel | str | os.PathLike[str],
        tokenizer: PreTrainedTokenizerBase | str,
        *,
        chunk_seconds: float | None = None,
        channels: int = 1,
        **options: Any,
    ) -> "LaceLMProcessor":
        """A processor that encodes with `LaceCodecModel.encode`'s options.

        Args:
            codec: A model, or a name for `load_codec`.
            tokenizer: That of the language model, or its name. The processor adds its tokens to a copy.
        """
        codec = codec if isinstance(codec, LaceCodecModel) else load_codec(codec)
        chosen = stream_options(codec.config, own_names(options), chunk_frames(chunk_seconds, codec.config))
        return cls(_own_tokenizer(tokenizer), codec, chosen, False, chunk_seconds, channels)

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
        return cls._from_record(_own_tokenizer(tokenizer), codec, record)

    @classmethod
    def _from_record(
        cls, tokenizer: PreTrainedTokenizerBase, codec: LaceCodecModel, record: Mapping[str, Any]
    ) -> "LaceLMProcessor":
        options = from_record(record["options"])
        return cls(tokenizer, codec, options, record["aligned"], record["chunk_seconds"], record["channels"])

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and vars(self).get(name, value) is not value:
            raise AttributeError(f"{name} decides what the ids mean, so it is fixed. Make another processor.")
        super().__setattr__(name, value)

    @property
    def sampling_rate(self) -> int:
        """That of the audio that it gives, in samples per second."""
        return self.codec.config.sampling_rate

    @property
    def feature_extractor(self) -> LaceFeatureExtractor:
        """transformers' pipelines look here for the sampling rate."""
        return LaceFeatureExtractor(self.sampling_rate)

    def resize_model(self, model: PreTrainedModel) -> PreTrainedModel:
        """Add the audio ids to a model's vocabulary, and have it generate until its turn ends. Return the model.

        A model that has these ids already keeps their weights, as does one with a loaded adapter.
        """
        vocabulary = self.vocabulary
        is_prepared = self._has_own_ids(model)
        if not is_prepared and not models.has_learned_rows(model, vocabulary):
            models.add_embeddings(model, vocabulary, self.codec, self.channels)
        elif not is_prepared and hasattr(model, "peft_config"):  # It was grown at random when it was loaded.
            models.start_frozen_rows(model, vocabulary, vocabulary.offset)
        if models.vocab_size(model) < len(self.tokenizer):  # The user has added tokens after ours.
            model.resize_token_embeddings(len(self.tokenizer))
        if not is_prepared:
            setattr(model.config, _MARK, self._identity())
            model.generation_config.update(**models.speech_settings(model, vocabulary, self.tokenizer.pad_token_id))
        models.BatchCheck.add_to(model, vocabulary)
        return model

    def trainable_token_indices(self, model: PreTrainedModel) -> dict[str, list[int]]:
        """For the field of this name in PEFT's `LoraConfig`, so that an adapter trains and stores only the new rows."""
        models.check_size(models.vocab_size(model), self.vocabulary)
        return {name: list(range(self.vocabulary.offset, len(self.tokenizer))) for name in models.token_layers(model)}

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
        """Make a batch of texts with their speech, to train on or to generate from.

        A row in place of the text goes to `encode_rows`, and a list of rows to `collate`.

        Args:
            text: What is said: one text or a list.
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
        if are_rows or isinstance(text, Mapping):
            if output_labels is False or any(each is not None for each in (audio, audio_ids, voice, voice_ids)):
                raise ValueError(
                    "Rows always get labels, and take their speech and their voice from their own columns."
                )
            return self.collate(text, padding, return_tensors) if are_rows else self.encode_rows(text)
        speech = self._encoder.audio.ids("audio", audio, audio_ids, sampling_rate)
        voices = self._encoder.audio.ids("voice", voice, voice_ids, sampling_rate)
        examples = collator.examples_of(self._encoder, text, speech, voices, bool(output_labels))
        return self._batch(examples, padding, return_tensors)

    def encode_rows(self, rows: Mapping[str, Any]) -> BatchFeature:
        """For `Dataset.map`: the ids and labels of a row, or of a batch of rows, that have speech or `messages`."""
        return BatchFeature(dict(collator.new_columns(self._encoder, rows)))

    def collate(
        self, rows: Sequence[Mapping[str, Any]], padding: bool = True, return_tensors: str | TensorType = "pt"
    ) -> BatchFeature:
        """A `data_collator`: a batch to train on, from rows that have been mapped or have not."""
        return self._batch([collator.to_collate(self._encoder, row) for row in rows], padding, return_tensors)

    def apply_chat_template(  # type: ignore[override]
        self,
        conversation: Sequence[Any],
        chat_template: str | None = None,
        *,
        tokenize: bool = False,
        return_dict: bool = False,
        return_tensors: str | TensorType | None = "pt",
        output_labels: bool = False,
        sampling_rate: int | None = None,
        padding: bool = True,
        **settings: Any,
    ) -> Any:
        """Put a conversation, or a list of them, through the model's own template.

        A message's content is a string or a list of parts. An audio part has a file's `path`, samples as `audio`, or
        a live encoder's `ids`.

        Args:
            tokenize: Give `(batch, ids)` in place of the text for a server.
            return_dict: Give those with their `attention_mask`.
            output_labels: Give `labels` too, for the assistant's turns.
            sampling_rate: That of any samples.
            settings: For the tokenizer's method, such as `add_generation_prompt`.
        """
        if output_labels and not (tokenize and return_dict):
            raise ValueError("output_labels needs tokenize=True and return_dict=True.")
        if refused := [
            name for name in ("truncation", "max_length", "return_assistant_tokens_mask") if settings.get(name)
        ]:
            raise ValueError(f"{refused[0]} is not taken. Speech is never cut, and output_labels marks the assistant.")
        settings["chat_template"] = chat_template or self.chat_template
        is_batch = bool(conversation) and isinstance(conversation[0], list | tuple)
        conversations = conversation if is_batch else [conversation]
        if not tokenize:
            prompts = [self._encoder.prompt(each, sampling_rate, settings) for each in conversations]
            return prompts if is_batch else prompts[0]
        examples = [self._encoder.example(each, sampling_rate, settings, output_labels) for each in conversations]
        batch = self._batch(examples, padding, return_tensors)
        return batch if return_dict else batch["input_ids"]

    def _batch(self, examples: list[Example], padding: bool, return_tensors: str | TensorType | None) -> BatchFeature:
        columns = collator.stack(examples, self.tokenizer.pad_token_id if padding else None)
        return BatchFeature(columns, tensor_type=return_tensors if padding else None)

    def live_encoder(self, sampling_rate: int | None = None) -> LiveIdEncoder:
        """An encoder for one turn of audio, with `push` and `flush`. Its ids are those of the whole clip.

        Args:
            sampling_rate: That of the samples, which is the codec's by default.
        """
        rate = self.sampling_rate if sampling_rate is None else sampling_rate
        check_count("sampling_rate, in Hz,", rate, least=1000)
        return LiveIdEncoder(self._encoder.audio, rate)

    def logits_processor(self, text: bool = False) -> SpeechLogitsProcessor:
        """For `generate`: it allows only ids that make speech, and the end. With `text`, also text around them."""
        return SpeechLogitsProcessor(self.vocabulary, text)

    def batch_decode(self, ids: Generated) -> list[torch.Tensor]:
        """The speech of all turns in each sequence, with or without its prompt. A server's text decodes too.

        Each is `(samples,)` on the CPU, or `(channels, samples)`.
        """
        return list(map(self._decoder.decode, self._decoder.sequences(ids)))

    def decode(self, ids: Generated) -> torch.Tensor:
        """`batch_decode` for one sequence."""
        return self._decoder.decode(self._decoder.sequence(ids))

    def decode_turns(self, ids: Generated) -> list[tuple[str, torch.Tensor | None]]:
        """The text of each turn in one sequence, and its audio if it has any. An empty answer is a turn too."""
        sequence = self._decoder.sequence(ids)
        if len(self.vocabulary.open_speech(sequence)) > 1:
            report_cut_off()
        turns = split_turns(sequence, self._encoder.text, self._encoder.audio)
        return [(text, self._decoder.audio(speech)) for text, speech in turns]

    def live_decoder(self, chunk_seconds: float | None = None, text: bool = False) -> LiveIdDecoder:
        """A decoder for one stream of ids, with `push` and `flush`.

        Args:
            chunk_seconds: The audio to decode at a time. By default, a causal codec gives each frame as soon as it is
                complete, and any other takes 0.32 s.
            text: Whether the answer may be text alone. Otherwise one without speech is an error.
        """
        return LiveIdDecoder(self._decoder, chunk_seconds, needs_speech=not text)

    def streamer(
        self, chunk_seconds: float | None = None, timeout: float | None = None, text: bool = False
    ) -> IdStreamer:
        """For one call of `generate`: an iterator of its turn's audio. It waits up to `timeout` seconds for each id."""
        return IdStreamer(self._decoder, chunk_seconds, timeout, text)

    def stream(
        self,
        model: Any,
        prompt: Mapping[str, Any] | None = None,
        *,
        chunk_seconds: float | None = None,
        text: bool = False,
        **settings: Any,
    ) -> Iterator[torch.Tensor]:
        """Run `model.generate(**prompt, **settings)` in a thread, and yield its turn's audio as it comes.

        Its errors are raised here, and leaving the loop stops it. With `text`, the model may write text too.
        """
        if not isinstance(prompt, Mapping | None):
            raise ValueError("A prompt holds input_ids. Give apply_chat_template tokenize=True and return_dict=True.")
        models.check_size(models.vocab_size(model), self.vocabulary)
        # An adapter is saved without the generation config, and without the note of its ids.
        own = models.speech_settings(model, self.vocabulary, self.tokenizer.pad_token_id)
        inputs = {} if self._has_own_ids(model) else own
        inputs |= {"max_length": None} if "max_new_tokens" in settings else {}
        inputs |= {**(prompt or {}), **settings}
        streamer = self.streamer(chunk_seconds, text=text)
        is_left = threading.Event()
        inputs = {name: each.to(model.device) if torch.is_tensor(each) else each for name, each in inputs.items()}
        inputs["logits_processor"] = [*inputs.get("logits_processor", ()), self.logits_processor(text)]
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
        fields = {"options": asdict(self.options), "aligned": self.aligned, "chunk_seconds": self.chunk_seconds}
        return self._identity() | fields | {"processor_class": name, "auto_map": auto_map({"AutoProcessor": name})}

    def save_pretrained(self, save_directory: str | os.PathLike[str], push_to_hub: bool = False, **kwargs: Any) -> Any:
        """Save the tokenizer, the settings and the codec, which goes in a folder of its own beside the model."""
        _save_codec(self.codec, Path(save_directory))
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
        processor = cls._from_record(tokenizer, codec, upgrade_lm_processor(saved))
        if not processor._is_own(saved):
            raise ValueError(f"The tokenizer or the codec in {name} is not the one that its processor was saved with.")
        if fixed := sorted(kwargs.keys() & {*_FIXED, *vars(processor.options)}):
            raise ValueError(f"{fixed[0]} decides what the ids mean, so a saved processor keeps its own.")
        return processor

    def __reduce__(self) -> tuple[Any, ...]:
        """Modules do not all pickle, and never to the same bytes, by which `Dataset.map` finds its cache."""
        weights = {name: each.cpu().clone().contiguous() for name, each in self.codec.state_dict().items()}
        codec = (self.codec.config.to_dict(), safetensors.torch.save(weights), str(self.codec.device))
        return _unpickled, (type(self), self.tokenizer, *codec, self.to_dict(), self.chat_template)

    def __repr__(self) -> str:
        # transformers would list the thousands of added tokens.
        return f"{type(self).__name__} {self.to_json_string()}"

    def _identity(self) -> dict[str, Any]:
        """All that decides what an id means."""
        ids = {"ids_version": IDS_VERSION, "offset": self.vocabulary.offset, **asdict(self.vocabulary.layout)}
        return ids | {"channels": self.channels, "fingerprint": self.codec.fingerprint()}

    def _is_own(self, saved: Mapping[str, Any]) -> bool:
        own = self._identity() | {"fingerprint": saved["fingerprint"]}
        return saved["fingerprint"] in self.codec.fingerprints() and own.items() <= upgrade_lm_processor(saved).items()

    def _has_own_ids(self, model: PreTrainedModel) -> bool:
        """Whether `resize_model` has prepared a model. It is an error if that was for other ids."""
        if (mark := getattr(model.config, _MARK, None)) and not self._is_own(mark):
            raise ValueError(
                "This model has the audio ids of another codec, tokenizer, or number of layers or channels. "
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


def _save_codec(codec: LaceCodecModel, folder: Path) -> None:
    """The checkpoints of a run share one file of weights through hard links, so each is whole without the others."""
    weights = folder / _CODEC_FOLDER / SAFE_WEIGHTS_NAME
    if weights.exists() and weights.stat().st_nlink > 1:  # Or writing it could change the others.
        weights.unlink()
    codec.save_pretrained(weights.parent)
    run = folder.parent if folder.name.startswith("checkpoint-") else folder
    others = (each for each in run.glob(f"checkpoint-*/{_CODEC_FOLDER}/{SAFE_WEIGHTS_NAME}") if each != weights)
    if same := next((each for each in others if filecmp.cmp(each, weights, shallow=False)), None):
        # Some file systems have no links, and the copy then stays.
        with suppress(OSError):
            link = weights.with_suffix(".link")
            link.hardlink_to(same)
            link.replace(weights)


def _unpickled(
    cls: type[LaceLMProcessor],
    tokenizer: PreTrainedTokenizerBase,
    config: dict[str, Any],
    weights: bytes,
    device: str,
    record: dict[str, Any],
    chat_template: str | None,
) -> LaceLMProcessor:
    use_one_thread_if_forked()
    with torch.random.fork_rng([]):
        codec = LaceCodecModel(LaceCodecConfig.from_dict(config))
    codec.load_state_dict(safetensors.torch.load(weights), assign=True)
    processor = cls._from_record(tokenizer, codec.to(device).eval(), record)
    processor.chat_template = chat_template
    return processor
