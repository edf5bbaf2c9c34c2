"""What can be evaluated: the original audio, a LACE codec, Opus, and a TTS model."""

import time
import zlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import av
import numpy as np
import soxr

from ..audio.samples import Samples
from ..codec.fingerprint import VBR_VERSION, weights_digest
from ..codec.modeling_lace_codec import LaceCodecModel
from ..codec.tokens import LaceTokens
from ..data.batches import encode_batch, run_batch
from ..quantization.options import Options, Overrides
from ..quantization.segments import to_ends
from ..tts.modeling_lace_tts import LaceTTSForCausalLM
from .corpus import Clip, Corpus, read_clip
from .metrics import MetricModels, Pair, Ratio, WordErrors, public_name

TTS_METRICS = ("wer", "utmos", "mos", "speaker_similarity", "voice_similarity")
"""Those that need no recording of the same words."""

_OPUS_RATE = 48_000


class SystemOutput(NamedTuple):
    """What a system made of a clip.

    Attributes:
        audio: By the prefix that its scores get. That of the main result is empty.
        costs: Such as `bitrate`, `frame_rate` and `rtf`.
        reference: What to compare the audio with, if not the clip.
        failure: Why there is no audio, if there is none.
    """

    audio: list[tuple[str, Samples]]
    costs: dict[str, Ratio]
    reference: Samples | None = None
    failure: str | None = None


class System(Protocol):
    """Turns a clip into audio to score."""

    @property
    def sampling_rate(self) -> int: ...

    def describe(self) -> dict[str, Any]:
        """Everything that decides the output, as JSON."""

    def __call__(self, clip: Clip) -> SystemOutput: ...


@dataclass(frozen=True)
class Original:
    """The audio as it is."""

    sampling_rate: int

    def describe(self) -> dict[str, Any]:
        return {"kind": "original", "sampling_rate": self.sampling_rate}

    def __call__(self, clip: Clip) -> SystemOutput:
        return SystemOutput([("", clip.audio)], {})


@dataclass(frozen=True)
class Codec:
    """A round trip through a LACE codec.

    Attributes:
        options: As for `encode`. `resolved` is the frozen value that they give, with which every clip is coded.
        gain_db: The audio is scaled by this before the codec, and back after it.
        batch_size: How many clips an `Evaluator` codes together. None fills each batch by its seconds of audio.
    """

    codec: LaceCodecModel
    options: Overrides
    gain_db: float = 0.0
    batch_size: int | None = 1
    resolved: Options = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "resolved", self.codec.config.options(**self.options))

    @property
    def sampling_rate(self) -> int:
        return self.codec.config.sampling_rate

    def describe(self) -> dict[str, Any]:
        config = self.codec.config
        return {
            "kind": "codec",
            "weights": weights_digest(self.codec),
            "backbone_config": config.backbone_config,
            "window": [config.window_seconds, config.context_seconds],
            "texture": float(config.texture),
            "options": asdict(self.resolved),
            "vbr_version": VBR_VERSION if self.resolved.vbr else None,
            "gain_db": self.gain_db,
            "batch_size": self.batch_size,
        }

    def __call__(self, clip: Clip) -> SystemOutput:
        return self.round_trip([clip])[0]

    def encode(self, clips: list[Samples]) -> LaceTokens:
        return encode_batch(self.codec, clips, self.resolved)

    def round_trip(self, clips: list[Clip]) -> list[SystemOutput]:
        """Code the clips as one batch. One that the codec refuses fails alone."""
        outputs = run_batch(self._round_trip, [clip.audio for clip in clips])
        return [SystemOutput([], {}, failure=each) if isinstance(each, str) else each for each in outputs]

    def _round_trip(self, clips: list[Samples]) -> list[SystemOutput]:
        gain = 10 ** (self.gain_db / 20)
        start = time.perf_counter()
        tokens = self.encode([gain * clip for clip in clips])
        decoded = self.codec.decode(**tokens, batched=len(clips) > 1).audio_values[:, 0].cpu().numpy() / gain
        rtf = (time.perf_counter() - start) * self.codec.config.frame_rate / int(tokens.durations[:, 0].sum())
        return [
            SystemOutput([("", decoded[index, : len(clip)])], self._costs(tokens, index, rtf))
            for index, clip in enumerate(clips)
        ]

    def _costs(self, tokens: LaceTokens, index: int, rtf: float) -> dict[str, Ratio]:
        """Those of one item of a batch."""
        own = replace(tokens, **{name: tokens[name][index, None] for name in tokens})
        own.options = tokens.options
        durations = own.durations[0]
        seconds = int(durations[0].sum()) / self.codec.config.frame_rate
        segments = int(durations.count_nonzero())
        return {
            "bitrate": Ratio(self.codec.bitrate(own) * seconds, seconds),
            "frame_rate": Ratio(segments / len(durations), seconds),
            "steps": Ratio(int(to_ends(durations).any(0).sum()), seconds),
            "segments": Ratio(segments, seconds),
            "rtf": Ratio(rtf * seconds, seconds),
        }


@dataclass(frozen=True)
class Opus:
    """libopus in its speech mode, at a variable bitrate around `target` bits per second. Only its payload counts."""

    target: int
    sampling_rate: int
    frame_ms: int = 60  # Better at a given bitrate than the 20 ms of calls, and latency does not count here.

    @classmethod
    def matched(cls, bitrate: float, clips: Iterable[Clip], sampling_rate: int) -> "Opus":
        """The lowest setting that spends at least `bitrate` on `clips`.

        Opus takes its setting as a hint, and its payload jumps where it widens its band: no exact match may exist.
        """
        audio = [clip.audio for clip in clips]
        seconds = sum(map(len, audio)) / sampling_rate
        low = bitrate * 0.8
        high = bitrate * 1.4
        while high > 1.005 * low:
            middle = cls(round((low + high) / 2), sampling_rate)
            spent = sum(8 * packet.size for samples in audio for packet in middle._encode(samples)[0]) / seconds
            if spent < bitrate:
                low = middle.target
            else:
                high = middle.target
        return cls(round(high), sampling_rate)

    def describe(self) -> dict[str, Any]:
        return {"kind": "opus", **asdict(self), "pyav": av.__version__}

    def __call__(self, clip: Clip) -> SystemOutput:
        packets, header = self._encode(clip.audio)
        decoder: Any = av.CodecContext.create("libopus", "r")
        # From the header, the decoder learns how many samples of delay to drop.
        decoder.extradata = header
        decoder.options = {"request_sample_fmt": "flt"}
        decoded = np.concatenate([frame.to_ndarray()[0] for packet in packets for frame in decoder.decode(packet)])
        audio = soxr.resample(decoded, _OPUS_RATE, self.sampling_rate)[: len(clip.audio)]
        bits = 8 * sum(packet.size for packet in packets)
        return SystemOutput([("", audio)], {"bitrate": Ratio(bits, len(clip.audio) / self.sampling_rate)})

    def _encode(self, audio: Samples) -> tuple[list[av.Packet], bytes]:
        encoder: Any = av.CodecContext.create("libopus", "w")
        encoder.sample_rate = _OPUS_RATE
        encoder.layout = "mono"
        encoder.format = "flt"
        encoder.bit_rate = self.target
        encoder.options = {"application": "voip", "frame_duration": str(self.frame_ms), "compression_level": "10"}
        frame = av.AudioFrame.from_ndarray(soxr.resample(audio, self.sampling_rate, _OPUS_RATE)[None], "flt", "mono")
        frame.sample_rate = _OPUS_RATE
        frame.pts = 0
        return [*encoder.encode(frame), *encoder.encode(None)], encoder.extradata


class TextToSpeech:
    """Says each clip's text several times, in the voice of another utterance of its speaker.

    The main scores are those of the candidate in which the ranking Whisper hears the fewest errors. Those named
    `single_` are means over all candidates: what one sample gives. `rtf` is that of one candidate made alone.

    Args:
        use_voice: False gives the model no reference. Speaker similarity is then to the clip itself.
    """

    def __init__(
        self,
        model: LaceTTSForCausalLM,
        corpus: Corpus,
        candidates: int = 10,
        ranking_model: str = "openai/whisper-small",
        use_voice: bool = True,
    ) -> None:
        if candidates < 1:
            raise ValueError(f"There must be at least 1 candidate, not {candidates}.")
        self.model = model
        self.processor = model.config.processor()
        self.corpus = corpus
        self.candidates = candidates
        self.ranking_model = ranking_model
        self.use_voice = use_voice
        self.sampling_rate = model.config.codec_config.sampling_rate
        metric_models = MetricModels(asr_model=ranking_model, device=str(model.device))
        self.ranker = WordErrors(metric_models) if candidates > 1 else None
        self.utterances = defaultdict(list)
        for index, speaker in enumerate(corpus.all_rows["speaker_id"]):
            if speaker:
                self.utterances[speaker].append(index)
        self.ids = corpus.ids()

    def describe(self) -> dict[str, Any]:
        return {
            "kind": "tts",
            "weights": weights_digest(self.model),
            "texture": float(self.model.config.codec_config.texture),
            "sampling": asdict(self.model.sampling()),
            "candidates": self.candidates,
            "ranking_model": public_name(self.ranking_model) if self.ranker else None,
            "use_voice": self.use_voice,
        }

    def __call__(self, clip: Clip) -> SystemOutput:
        seed = zlib.crc32(clip.id.encode())
        try:
            voice = self._voice(clip, seed) if self.use_voice else None
            one = self.processor(clip.text, voice, self.sampling_rate)
            start = time.perf_counter()
            outputs = [self.model.generate(**one, seed=seed)]
            first = outputs[0]["audio"][0].cpu()  # Waits for a GPU to finish.
        except ValueError as error:
            return SystemOutput([], {}, failure=str(error))
        rtf = Ratio(time.perf_counter() - start, len(first) / self.sampling_rate)
        if self.candidates > 1:
            others = self.processor([clip.text] * (self.candidates - 1), voice, self.sampling_rate)
            outputs.append(self.model.generate(**others, seed=seed + 1))

        spoken = [audio.cpu().numpy() for output in outputs for audio in output["audio"]]
        segments = sum(int(output["durations"][:, 0].count_nonzero()) for output in outputs)
        costs = {
            "frame_rate": Ratio(segments, sum(map(len, spoken)) / self.sampling_rate),
            "stopped": Ratio(100 * sum(output["stop_reasons"].count("end") for output in outputs), len(spoken)),
            "rtf": rtf,
        }
        ranker = self.ranker
        if ranker is None:
            return SystemOutput([("", spoken[0])], costs, voice)
        try:
            best = min(spoken, key=lambda audio: ranker(Pair(audio, audio, self.sampling_rate, clip.text)).total)
        except ValueError:  # Whisper's normalizer leaves nothing of a text in brackets, so nothing ranks them.
            best = spoken[0]
        return SystemOutput([("", best), *(("single_", audio) for audio in spoken)], costs, voice)

    def _voice(self, clip: Clip, seed: int) -> Samples:
        others = [index for index in self.utterances[clip.speaker_id] if self.ids[index] != clip.id]
        rng = np.random.default_rng(seed)
        while others:
            index = int(rng.choice(others))
            others.remove(index)
            other = read_clip(self.corpus.all_rows[index], self.sampling_rate)
            if isinstance(other, Clip):
                return other.audio
        raise ValueError("its speaker is unknown, or has no other utterance")
