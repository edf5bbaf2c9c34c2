"""Runs `take_step` in torch, eager or compiled, and keeps the decoder's cache. `onnx_model.py` does so for ONNX."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional as F
from transformers import Cache, DynamicCache, DynamicLayer, StaticCache, StaticLayer

from .request import Request
from .sampling import GRAPH_INPUTS, sample_noise
from .sequences import Prompt, positions_of
from .step import Limits, ScoreProcessor, StepOutput, StepState, take_step

Stepper = Callable[[StepState, ScoreProcessor | None], StepOutput]
"""`take_step` for one batch, with all that does not change from step to step filled in."""

# Each size of a static cache is compiled anew, and each step attends to all of it. So it starts at this size, which
# holds most sentences, and doubles when it is full.
_LEAST_CAPACITY = 256
_LEAST_ROOM = 32


class TorchStepper:
    """Takes the steps of one batch. The first reads the prompt too, and only the later ones are compiled."""

    def __init__(self, model: Any, request: Request, prompt: Prompt, limits: Limits) -> None:
        self.model = model
        self.prompt = prompt
        self.limits = limits
        self.sampling = request.sampling
        self.generator = request.generator
        self.config = model.decoder.config

        self.compiled_step: Any = None
        if request.compile_config is not None:
            self.compiled_step = torch.compile(take_step, **request.compile_config.to_dict())
            # As tensors, these can change from call to call with no new compilation.
            values = {name: [float(getattr(self.sampling, name))] for name in GRAPH_INPUTS}
            tensors = {name: torch.tensor(value, device=model.device) for name, value in values.items()}
            self.sampling = self.sampling.with_inputs(tensors)

        self.length = prompt.mask.shape[1]
        most_segments = int(torch.minimum(limits.max_frames, limits.max_segments).max())
        longest = self.length + 1 + most_segments + model.num_layers
        self.mask = F.pad(prompt.mask, (0, _capacity(longest) - self.length), value=1)
        self.positions = positions_of(self.mask[:, : self.length + 1])

        self.is_static = request.cache_implementation == "static" or self.compiled_step is not None
        if self.is_static:
            can_grow = all(type(layer) is StaticLayer for layer in StaticCache(self.config, longest).layers)
            self.capacity = _capacity(self.length + 1 if can_grow else longest)
            self.cache: Cache = StaticCache(self.config, self.capacity)
        else:
            self.cache = DynamicCache(config=self.config)
            self.cache.layers = [_GrowingLayer() if type(each) is DynamicLayer else each for each in self.cache.layers]

    # A small model's time is mostly that of calling torch, which inference mode cuts by a tenth. Its tensors refuse
    # gradients and changes in place, so none of them goes to the user.
    @torch.inference_mode()
    def __call__(self, state: StepState, process: ScoreProcessor | None) -> StepOutput:
        """Take the next step."""
        is_first = self.prompt.embeddings.shape[1] > 0
        tracks_phonemes = self.prompt.phoneme_states is not None
        noise = sample_noise(self.sampling, state.durations, tracks_phonemes, is_first, self.generator)
        self.length += 1
        if self.is_static and self.length > self.capacity:
            self._grow_static_cache()
        mask = self.mask[..., : self.capacity if self.is_static else self.length]

        fixed = (self.model, self.sampling, self.prompt, self.limits)
        if self.compiled_step is None or is_first or process is not None:
            output = take_step(*fixed, state, noise, mask, self.positions, self.cache, process)
        else:
            # A stopping criterion replaces the lengths outside inference mode, which would compile the step again.
            state = state._replace(lengths=state.lengths.clone())
            output = self.compiled_step(*fixed, state, noise, _compact(mask), self.positions, self.cache)
            if not state.step.is_cpu:
                # A CUDA graph's next run overwrites its outputs.
                output = output._replace(state=StepState._make(map(torch.clone, output.state)))

        self.positions = self.positions[:, -1:] + 1
        if is_first:
            self._drop_prompt()
        return output

    def _drop_prompt(self) -> None:
        """The prompt is in the cache now. For a compiled step, what is left has shapes that fit any text."""
        embeddings, mask, codewords, states = self.prompt
        if states is not None and self.compiled_step is not None:
            indices = torch.arange(self.model.config.max_phonemes + 3, device=states.device)
            states = states[:, indices.clamp(max=states.shape[1] - 1)]
        self.prompt = Prompt(_compact(embeddings[:, :0]), _compact(mask[:, :0]), codewords, states)

        # With a dynamic cache, transformers reads a 2-D mask from the device, so the paper's decoder gets a 4-D one.
        # Other decoders may have to add a window to theirs.
        takes_4d_mask = self.config.model_type == "gpt_neox" and self.config._attn_implementation in ("sdpa", "eager")
        if takes_4d_mask and not self.is_static:
            is_padding = self.mask[:, None, None] == 0
            self.mask = embeddings.new_zeros(is_padding.shape).masked_fill(
                is_padding, torch.finfo(embeddings.dtype).min
            )

    def _grow_static_cache(self) -> None:
        layers: Any = self.cache.layers
        self.capacity *= 2
        self.cache = StaticCache(self.config, self.capacity)
        for index, layer in enumerate(layers):
            if layer.is_initialized:
                self.cache.update(layer.keys, layer.values, index)


class _GrowingLayer(DynamicLayer):
    """A dynamic cache that keeps room to grow. transformers' copies all of itself in each step."""

    capacity = 0

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        start = self.get_seq_length()
        end = start + key_states.shape[-2]
        if end > self.capacity:
            keys, values = super().update(key_states, value_states, *args, **kwargs)
            room = end // 2 + _LEAST_ROOM
            self.capacity = end + room
            self.key_buffer = F.pad(keys, (0, 0, 0, room))
            self.value_buffer = F.pad(values, (0, 0, 0, room))
        else:
            self.key_buffer[:, :, start:end] = key_states
            self.value_buffer[:, :, start:end] = value_states
        self.keys = self.key_buffer[:, :, :end]
        self.values = self.value_buffer[:, :, :end]
        return self.keys, self.values


def _capacity(positions: int) -> int:
    capacity = _LEAST_CAPACITY
    while capacity < positions:
        capacity *= 2
    return capacity


def _compact(view: torch.Tensor) -> torch.Tensor:
    # A slice has the strides of the whole, and each new stride would compile the step again.
    return view.clone(memory_format=torch.contiguous_format)
