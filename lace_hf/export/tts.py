"""A TTS model as two ONNX graphs, traced from `generation_prompt` and `take_step`. `tts/onnx_model.py` runs them."""

import copy
import hashlib
import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import nn
from tqdm.auto import tqdm
from transformers import DynamicCache, DynamicLayer

from ..backbones.spectral.backbone import SpectralBackbone
from ..hub.card import write_credits
from ..hub.source import Source
from ..tts.modeling_lace_tts import LaceTTSForCausalLM
from ..tts.onnx_model import (
    CACHE_NAMES,
    CODEC_WEIGHTS,
    EXPORT_TYPE,
    FORMAT_VERSION,
    PROMPT_GRAPH,
    STEP_GRAPH,
    ExportedTTS,
)
from ..tts.sampling import GRAPH_INPUTS, Noise, Sampling, sample_noise
from ..tts.sequences import Prompt
from ..tts.step import Limits, StepState, take_step
from .codec import export_decoder
from .graph import quiet, write_graph
from .ort_kernels import fuse, translations

# How much of the codes' probability an export may move. Rounding alone moves under a tenth of the first.
_TOLERANCE = 1e-3
_INT8_TOLERANCE = 0.1
_TRANSFORMERS_KEYS = ("_name_or_path", "architectures", "auto_map")


def write_tts(model: LaceTTSForCausalLM, folder: Path, int8: bool) -> None:
    """Fill an empty folder. The graphs are kept only if ONNX Runtime gives the probabilities that torch does.

    Raises:
        ValueError: The model or its codec's decoder cannot be a graph, or int8 changes it too much.
    """
    if any(each.is_meta for each in model.parameters()):
        raise ValueError("An offloaded model cannot be exported. Load it without a device_map.")
    model = copy.deepcopy(model).to("cpu", torch.float32).eval().requires_grad_(False)
    model.set_attn_implementation("eager")
    with tqdm(desc="Exporting the voice", total=3, leave=False) as progress:
        # The voice speaks through the codec's own decoder. This graph is for other runtimes, if it can be exact.
        if not isinstance(model.codec.backbone, SpectralBackbone):
            export_decoder(model.codec, folder)
        progress.update()
        try:
            _write_graphs(model, folder, int8)
            progress.update()
            _write_codec_and_config(model, folder, int8)
            error = _distance(model, ExportedTTS(model.config, Source(folder)))
        except OSError:
            raise
        except Exception as failure:  # Those of the exporter and of ONNX Runtime have no other base in common.
            cause = str(failure.__cause__ or failure).strip().partition("\n")[0]
            kind = model.config.decoder_config.model_type
            raise ValueError(f"This TTS model, with a {kind} decoder, cannot be exported: {cause}") from failure
    if not error <= (_INT8_TOLERANCE if int8 else _TOLERANCE):
        advice = "Export it with --no-int8 (in Python, int8=False)." if int8 else "Does its decoder branch on a size?"
        raise ValueError(f"The graphs move {error:.1%} of the probability of this model's codes. {advice}")


def _write_graphs(model: LaceTTSForCausalLM, folder: Path, int8: bool) -> None:
    sampling = model.sampling()
    ids = _example_ids(model, 9)
    reference = (torch.zeros(1, model.num_layers, 13, dtype=torch.long), torch.ones(1, 13, dtype=torch.long))
    prompt = model.generation_prompt(ids, None, reference, sampling.is_guided)
    _write_step(model, sampling, prompt, folder / STEP_GRAPH)
    if int8:
        _quantize(folder / STEP_GRAPH)
    _write_prompt(_Prompt(model, sampling.is_guided), ids, reference, folder / PROMPT_GRAPH)


def _example_ids(model: LaceTTSForCausalLM, count: int) -> torch.Tensor:
    return 1 + torch.arange(14, 14 + min(count, model.config.max_phonemes))[None] % len(model.config.symbols)


def _write_codec_and_config(model: LaceTTSForCausalLM, folder: Path, int8: bool) -> None:
    weights = {
        name: each.clone(memory_format=torch.contiguous_format) for name, each in model.codec.state_dict().items()
    }
    (folder / CODEC_WEIGHTS).write_bytes(save(weights))
    digest = hashlib.sha256()
    for path in sorted(folder.glob("*.onnx*")):
        with path.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    export = {
        "format_version": FORMAT_VERSION,
        "int8": int8,
        "has_two_voices": model.has_two_voices,
        "sampling": asdict(model.sampling()),
        "digest": digest.hexdigest(),
    }
    config = {name: value for name, value in model.config.to_dict().items() if name not in _TRANSFORMERS_KEYS}
    config |= {"model_type": EXPORT_TYPE, "export": export}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    write_credits(model.config, folder)


@torch.no_grad()
def _distance(model: LaceTTSForCausalLM, exported: ExportedTTS) -> float:
    """The mean total variation between their predictions. A trace follows one path, so these sizes are not its own."""
    distances = []
    # The first run has no reference, and its speech is the reference of the second.
    inputs = {"input_ids": _example_ids(model, 14)}
    for _ in range(2):
        made: Any = exported.generate(**inputs, seed=0, max_new_tokens=10, output_logits=True)  # type: ignore[arg-type]
        forced = model(
            **inputs, audio_codes=made.audio_codes, durations=made.durations, phoneme_moves=made.phoneme_moves
        )
        difference = torch.stack(made.logits, 1).softmax(-1) - forced.logits.softmax(-1)
        distances.append(difference.abs().sum(-1).mean() / 2)
        inputs = {
            "input_ids": _example_ids(model, 1),
            "reference_codes": made.audio_codes,
            "reference_durations": made.durations,
        }
    return float(torch.stack(distances).max())


class _Prompt(nn.Module):
    def __init__(self, model: LaceTTSForCausalLM, is_guided: bool) -> None:
        super().__init__()
        self.model = model
        self.is_guided = is_guided

    def forward(self, ids: torch.Tensor, codes: torch.Tensor, durations: torch.Tensor) -> tuple[torch.Tensor, ...]:
        prompt = self.model.generation_prompt(ids, None, (codes, durations), self.is_guided)
        return tuple(each for each in (prompt.embeddings, prompt.mask, prompt.phoneme_states) if each is not None)


def _write_prompt(module: _Prompt, ids: torch.Tensor, reference: tuple[torch.Tensor, ...], path: Path) -> None:
    inputs = {"input_ids": ids, "reference_codes": reference[0], "reference_durations": reference[1]}
    axes = {"input_ids": {1: "symbols"}, "reference_codes": {2: "segments"}, "reference_durations": {1: "segments"}}
    outputs = ["embeddings", "mask"]
    if module.model.config.track_phonemes:
        outputs.append("phoneme_states")
        axes["phoneme_states"] = {1: "states"}
    else:
        axes |= {"embeddings": {1: "unread"}, "mask": {1: "unread"}}
    write_graph(module, inputs, outputs, axes, path)


class _Step(nn.Module):
    """`take_step` with flat tensors in and out, for one item without padding."""

    def __init__(self, model: LaceTTSForCausalLM, sampling: Sampling, codewords: Any, names: list[str]) -> None:
        super().__init__()
        self.model = copy.deepcopy(model)
        self.sampling = sampling
        self.codewords = codewords
        self.names = names
        self.cache = fuse(self.model, codewords)

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given = dict(zip(self.names, tensors, strict=True))
        embeddings = given["embeddings"]
        positions = given["positions"]
        last = positions[0, -1].int()
        self.cache.tensors = {name: each for name, each in given.items() if name.startswith(CACHE_NAMES)}
        self.cache.lengths = last.expand(embeddings.shape[0]), last + 1
        prompt = Prompt(embeddings, positions[:, 1:], self.codewords, given.get("phoneme_states"))
        limits = Limits._make(map(given.get, Limits._fields))
        state = StepState._make(map(given.get, StepState._fields))
        noise = Noise._make(given.get(f"noise_{name}") for name in Noise._fields)
        sampling = self.sampling.with_inputs(given)
        output = take_step(self.model, sampling, prompt, limits, state, noise, None, positions, None)
        return output.logits, output.scores, *output.state, *self.cache.tensors.values()


def _write_step(model: LaceTTSForCausalLM, sampling: Sampling, prompt: Prompt, path: Path) -> None:
    cache: Any = DynamicCache(config=model.decoder.config)
    if any(type(layer) is not DynamicLayer for layer in cache.layers):
        raise ValueError("it has a sliding window or a recurrent state, and a graph holds only a plain cache.")
    # One run shows the shapes of the keys and values.
    embeddings = torch.zeros(len(prompt.mask), 5, prompt.embeddings.shape[-1])
    model.decoder(inputs_embeds=embeddings, use_cache=True, **{model._keywords.cache: cache})
    cached = {}
    for index, layer in enumerate(cache.layers):
        cached[f"keys_{index}"] = layer.keys
        cached[f"values_{index}"] = layer.values
    state = StepState.first(1, model.num_layers, model.end_token, sampling, model.device)
    noise = sample_noise(sampling, state.durations, model.config.track_phonemes, False, torch.Generator())

    given = {
        "embeddings": embeddings[:, :3],
        "positions": torch.arange(4)[None],
        "phoneme_states": prompt.phoneme_states,
    }
    given |= {name: torch.ones(1, dtype=torch.long) for name in Limits._fields}
    given |= {name: torch.tensor([float(getattr(sampling, name))]) for name in GRAPH_INPUTS}
    given |= {f"noise_{name}": each for name, each in noise._asdict().items()} | state._asdict() | cached
    inputs = {
        name: each.clone(memory_format=torch.contiguous_format) for name, each in given.items() if each is not None
    }
    axes = {"embeddings": {1: "unread"}, "positions": {1: "new"}, "phoneme_states": {1: "states"}}
    axes |= {prefix + name: {2: "capacity"} for name in cached for prefix in ("", "next_")}
    outputs = ["logits", "scores", *(f"next_{name}" for name in (*StepState._fields, *cached))]
    write_graph(_Step(model, sampling, prompt.codewords, list(inputs)), inputs, outputs, axes, path, translations())


def _quantize(path: Path) -> None:
    """8-bit weights with a scale for each block. The inputs are rounded in the same blocks when the graph runs."""
    import onnx

    # On import, this module sets up the root logger, unless that has a handler.
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        from onnxruntime.quantization import matmul_nbits_quantizer as library
    finally:
        logging.root.removeHandler(handler)
    with quiet():
        quantizer = library.MatMulNBitsQuantizer(
            onnx.load(path), bits=8, block_size=128, is_symmetric=True, accuracy_level=4
        )
        quantizer.process()
    data = path.with_name(f"{path.name}.data")
    is_large = data.exists()
    data.unlink(missing_ok=True)
    onnx.save(quantizer.model.model, path, save_as_external_data=is_large, location=data.name)
