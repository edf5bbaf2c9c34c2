"""A TTS model that `lace export` wrote, in ONNX Runtime. docs/reference/tts.md describes the folder."""

import math
from dataclasses import asdict
from typing import Any, NoReturn, Self

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import PreTrainedConfig

from ..codec.modeling_lace_codec import LaceCodecModel
from ..devices import open_graph
from ..hub.source import Source
from .configuration_lace_tts import LaceTTSConfig
from .modeling_lace_tts import LaceTTSForCausalLM
from .pretrained import LaceTTSPreTrainedModel
from .request import Request
from .sampling import GRAPH_INPUTS, Sampling, generation_config_for
from .sequences import Prompt, Reference
from .step import Limits, ScoreProcessor, StepOutput, StepState
from .stepper import Stepper

EXPORT_TYPE = "lace_tts_onnx"
FORMAT_VERSION = 1
PROMPT_GRAPH = "prompt.onnx"
STEP_GRAPH = "step.onnx"
CODEC_WEIGHTS = "codec.safetensors"
CACHE_NAMES = ("keys_", "values_")
_LEAST_CAPACITY = 256
_FREE_SETTINGS = (*GRAPH_INPUTS, "max_seconds_per_phoneme", "max_new_tokens")


class ExportConfig(PreTrainedConfig):
    """Stands for an export among the Auto classes, which would otherwise advise upgrading transformers."""

    model_type = EXPORT_TYPE

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> NoReturn:
        raise ValueError("This is an ONNX export, which the Auto classes cannot run. Load it with lace_hf.load_tts.")


class ExportedTTS(LaceTTSForCausalLM):
    """It speaks as the model that it was made from, through `speak` and `generate`, one text at a time and on a CPU.

    The prompt and the steps run in ONNX Runtime. The codec, which reads a voice and decodes the tokens, runs in torch.
    """

    takes_batches = False

    def __init__(self, config: LaceTTSConfig, source: Source) -> None:
        # The graphs take the place of all layers that the torch model would build.
        LaceTTSPreTrainedModel.__init__(self, config)
        export = source.settings("config.json").get("export") or {}
        if export.get("format_version") != FORMAT_VERSION:
            raise ValueError(f"{source} is an export in a format that this lace-hf does not read. Export it again.")
        self.graphs = {name: _open_graph(source, name) for name in (PROMPT_GRAPH, STEP_GRAPH)}
        self.has_two_voices = export.get("has_two_voices", False)
        self.traced = Sampling(**export["sampling"])
        self.generation_config = generation_config_for(**export["sampling"])
        options = config.codec_config.options()
        self.num_layers = options.num_quantizers
        self.max_duration = options.max_duration
        self.end_token = config.codec_config.codebook_size
        with torch.random.fork_rng(devices=[]):
            self.codec = LaceCodecModel(config.codec_config)
        self.codec.belongs_to_tts = True
        try:
            self.codec.load_state_dict(load_file(source.file(CODEC_WEIGHTS)))
        except (SafetensorError, RuntimeError) as error:
            raise ValueError(f"{CODEC_WEIGHTS} of {source} is damaged, or does not fit its config.") from error
        # Results tell models apart by a hash of their values, which must differ where the graphs do.
        self.register_buffer("digest", torch.tensor(list(bytes.fromhex(export["digest"]))))
        self.eval()

    @property
    def dtype(self) -> torch.dtype:
        """That of the graphs' inputs and outputs."""
        return torch.float32

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """An export stays on the CPU, in float32."""
        wanted = (*args, kwargs.get("device"), kwargs.get("dtype"))
        if not all(each in (None, torch.float32) or str(each).startswith("cpu") for each in wanted):
            self._only_speaks()
        return self

    def train(self, mode: bool = True) -> Self:
        """An export cannot be trained."""
        if mode:
            self._only_speaks()
        return super().train(False)

    def _only_speaks(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("An ONNX export only speaks, and only on a CPU. Load the model that it was made from.")

    forward = save_pretrained = push_to_hub = get_input_embeddings = cuda = _only_speaks

    def generation_prompt(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None, reference: Reference, is_guided: bool
    ) -> Prompt:
        """The graph's prompt, without any padding. It has the row of a blank text if the export is guided."""
        ids = input_ids if attention_mask is None else input_ids[:, attention_mask[0].bool()]
        if not ids.numel() or ids.min() < 0 or ids.max() >= self.config.decoder_config.vocab_size:
            raise ValueError(
                f"A text needs at least one id, and ids from 0 to {self.config.decoder_config.vocab_size - 1}."
            )
        codes, durations = reference or (torch.zeros(1, self.num_layers, 0), torch.zeros(1, 0))
        # No reference is one of padding alone, as a graph may fail on an empty axis.
        codes, durations = (torch.nn.functional.pad(each, (0, 1)) for each in (codes, durations))
        inputs = {"input_ids": ids, "reference_codes": codes, "reference_durations": durations}
        outputs = self.graphs[PROMPT_GRAPH].run(None, {name: each.long().numpy() for name, each in inputs.items()})
        embeddings, mask, *states = map(torch.from_numpy, outputs)
        is_real = mask[0].bool()
        return Prompt(embeddings[:, is_real], mask[:, is_real], None, *states)

    def stepper(self, request: Request, prompt: Prompt, limits: Limits) -> Stepper:
        """What takes the steps of generation after this prompt."""
        if request.compile_config is not None or request.cache_implementation != "dynamic":
            raise ValueError("An ONNX export takes no compile_config or cache_implementation. It is a graph already.")
        traced = asdict(self.traced)
        free = [name for name in _FREE_SETTINGS if name != "guidance_scale" or self.traced.is_guided]
        for name, value in asdict(request.sampling).items():
            if name not in free and value != traced[name]:
                raise ValueError(
                    f"This ONNX export was made with {name}={traced[name]}, which it cannot change. "
                    "Set it in the generation config of the model that it was made from, and export that again."
                )
        return _GraphStepper(self.graphs[STEP_GRAPH], request, prompt, limits)


class _GraphStepper:
    """The graph reads and writes NumPy arrays that are bound to it once, and fills its cache in place."""

    def __init__(self, graph: Any, request: Request, prompt: Prompt, limits: Limits) -> None:
        self.graph = graph
        self.binding = graph.io_binding()
        self.arrays: dict[str, np.ndarray] = {}
        self.generator = request.generator
        self.is_first = True
        self.length = prompt.embeddings.shape[1]
        self.capacity = 0
        shapes = {each.name: each.shape for each in graph.get_inputs()}
        self.cache_shapes = {name: shape for name, shape in shapes.items() if name.startswith(CACHE_NAMES)}

        given = {"embeddings": prompt.embeddings, "phoneme_states": prompt.phoneme_states, **limits._asdict()}
        self._bind({name: each.contiguous().numpy() for name, each in given.items() if each is not None})
        self._bind({name: np.array([getattr(request.sampling, name)], np.float32) for name in GRAPH_INPUTS})
        self._bind({"positions": np.arange(self.length + 1)[None]})

        # On a CPU, filling one buffer gives the numbers of `sample_noise`, in a fraction of its time.
        sizes = {name: math.prod(shape) for name, shape in shapes.items() if name.startswith("noise_")}
        self.noise = torch.ones(sum(sizes.values()))
        self.noise_views = dict(zip(sizes, self.noise.split(list(sizes.values())), strict=True)) if sizes else {}
        self._bind({name: view.view(shapes[name]).numpy() for name, view in self.noise_views.items()})

        self._bind({each.name: np.empty(each.shape, np.float32) for each in graph.get_outputs()[:2]}, is_output=True)
        self.logits = torch.from_numpy(self.arrays["logits"])
        self.scores = torch.from_numpy(self.arrays["scores"])

    def __call__(self, state: StepState, process: ScoreProcessor | None) -> StepOutput:
        """Take the next step. The state that it returns holds NumPy arrays, and its logits last until the next step."""
        if process is not None:
            raise ValueError("An ONNX export takes no logits_processor. Load the model that it was made from.")
        arrays = self.arrays
        if self.is_first:
            self._bind({name: each.numpy().copy() for name, each in state._asdict().items()})
            self._bind({f"next_{name}": arrays[name].copy() for name in StepState._fields}, is_output=True)
        for name, each in zip(StepState._fields, state, strict=True):
            arrays[name][:] = each
        self._sample_noise()
        self.length += 1
        if self.length > self.capacity:
            self._grow_cache()

        self.graph.run_with_iobinding(self.binding)

        if self.is_first:
            # The prompt is in the cache now.
            self._bind({"embeddings": arrays["embeddings"][:, :0].copy(), "positions": np.zeros((1, 1), np.int64)})
            self.is_first = False
        arrays["positions"][0, 0] = self.length
        next_state = StepState._make([arrays[f"next_{name}"].copy() for name in StepState._fields])
        return StepOutput(next_state, self.logits, self.scores)

    def _sample_noise(self) -> None:
        if not self.is_first:
            self.noise.uniform_(generator=self.generator)
            return
        for name, view in self.noise_views.items():
            # The first step has nothing to repeat.
            if name != "noise_repeat":
                view.uniform_(generator=self.generator)

    def _grow_cache(self) -> None:
        used = self.capacity
        self.capacity = max(2 * self.length, _LEAST_CAPACITY)
        for name, (rows, heads, _, size) in self.cache_shapes.items():
            larger = np.zeros((rows, heads, self.capacity, size), np.float32)
            larger[:, :, :used] = self.arrays.get(name, 0)
            self._bind({name: larger})
            self._bind({f"next_{name}": larger}, is_output=True)

    def _bind(self, arrays: dict[str, np.ndarray], is_output: bool = False) -> None:
        bind = self.binding.bind_output if is_output else self.binding.bind_input
        for name, array in arrays.items():
            bind(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
        # The binding has only their addresses.
        self.arrays.update(arrays)


def _open_graph(source: Source, name: str) -> Any:
    path = source.file(name)
    source.has(f"{name}.data")  # The weights of a graph over 2 GB. This fetches them from the Hub.
    return open_graph(path)
