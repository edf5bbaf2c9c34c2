"""One step of generation: the model, guidance, sampling and the next state. It runs eager or compiled."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional as F
from transformers import Cache, DynamicCache, DynamicLayer, StaticCache, StaticLayer

from .heads import for_few_rows
from .sampling import NUMBERS, Noise, Sampling, Settings, sample_codes, sample_durations, sample_transitions
from .sequences import Logits, Prompt, Steps, positions_of

# One step of generation: the model, guidance, sampling and the next state.
#
# It is one pure function that reads nothing from the device. Its shapes are fixed but for those of a dynamic cache,
# which is also all that it changes in place. Eager torch, `torch.compile` and the ONNX export all run `take_step`.

UNKNOWN_LENGTH = 2**31
# For each frame that a code repeats past `max_duration`. Two real segments in a row can have one code, so it is finite.
_REPEAT_PENALTY = 0.25


class Limits(NamedTuple):
    """Where each item's first layer ends. All are `(batch,)`.

    Attributes:
        max_frames, max_segments: It is cut off once it has this many frames, or segments.
        num_states: A model that tracks phonemes ends when it has passed this many states, and not before.
    """

    max_frames: torch.Tensor
    max_segments: torch.Tensor
    num_states: torch.Tensor


class State(NamedTuple):
    """All that a step needs of those before it, beside the decoder's cache. The default shape is `(batch,)`.

    Attributes:
        step: `(1,)`: how many steps were taken.
        codes: `(batch, layers, window)`: the latest steps in the delay pattern, the newest last.
        durations: `(batch, layers)`: those of the segments that the layers' newest codes belong to.
        run_frames: `(batch, layers)`: how long each layer's code has lasted.
        frames: The frames of all segments so far.
        lengths: The number of segments, or `UNKNOWN_LENGTH` until the first layer ends.
        was_cut_off: Whether a limit ended it.
        phoneme, phoneme_frames: With `track_phonemes`, the HMM state and the frames spent in it.
        survival: The probability of all self-loops in that state.
    """

    step: torch.Tensor
    codes: torch.Tensor
    durations: torch.Tensor
    run_frames: torch.Tensor
    frames: torch.Tensor
    lengths: torch.Tensor
    was_cut_off: torch.Tensor
    phoneme: torch.Tensor
    phoneme_frames: torch.Tensor
    survival: torch.Tensor

    @classmethod
    def first(cls, batch: int, layers: int, end_token: int, sampling: Sampling, device: torch.device) -> "State":
        """Before the first step."""

        def full(value: float, *shape: int) -> torch.Tensor:
            return torch.full((batch, *shape), value, device=device)

        return cls(
            step=torch.zeros(1, dtype=torch.long, device=device),
            codes=full(end_token + 1, layers, max(layers + 1, sampling.repetition_window)),
            durations=full(0, layers),
            run_frames=full(0, layers),
            frames=full(0),
            lengths=full(UNKNOWN_LENGTH),
            was_cut_off=full(False),
            phoneme=full(0),
            phoneme_frames=full(0),
            survival=full(1.0).float(),
        )


class Stepped(NamedTuple):
    """The next state, and the `(batch, layers, size + 1)` logits of the codes, before and after guidance."""

    state: State
    logits: torch.Tensor
    scores: torch.Tensor


def take_step(
    model: Any,
    sampling: Sampling,
    prompt: Prompt,
    limits: Limits,
    state: State,
    noise: Noise,
    mask: torch.Tensor | None,
    positions: torch.Tensor,
    cache: Cache | None,
    process: Callable[[torch.Tensor], torch.Tensor] | None = None,
) -> Stepped:
    """Sample one code for each layer, and a duration.

    Args:
        model: A `LaceTTSForCausalLM`.
        prompt: Its `embeddings` are those that are not yet in the cache, so only the first step has any. For guidance,
            its rows are the items, and then the same items with blank texts.
        mask, positions, cache: As for `predict_steps`.
        process: Changes the scores before they are sampled.
    """
    batch = state.codes.shape[0]
    is_guided = prompt.embeddings.shape[0] > batch

    def rows(tensor: torch.Tensor) -> torch.Tensor:
        return torch.cat([tensor, tensor]) if is_guided else tensor

    conditioning = None
    if model.tracker is not None:
        place = rows(state.phoneme)[:, None], rows(state.phoneme_frames)[:, None]
        conditioning = model.tracker.condition(prompt.phoneme_states, *place)
    steps = Steps(rows(state.codes[..., -model.codes.context_steps :]), rows(state.durations[:, :1]), conditioning)
    logits: Logits = model.predict_steps(prompt, steps, mask, positions, cache).logits

    scores = codes = logits.codes[:, -1].float()
    if is_guided:
        own, blank = codes.log_softmax(-1).chunk(2)
        scores = blank + sampling.guidance_scale * (own - blank)
    scores = scores if process is None else process(scores)
    transitions = None if logits.transitions is None else logits.transitions[:batch, -1].float()
    state = _advanced(state, scores, logits.durations[:batch, -1].float(), transitions, sampling, limits, noise)
    return Stepped(state, codes[:batch], scores)


def _advanced(
    state: State,
    scores: torch.Tensor,
    duration_logits: torch.Tensor,
    transition_logits: torch.Tensor | None,
    sampling: Sampling,
    limits: Limits,
    noise: Noise,
) -> State:
    """Sample, and keep the result valid.

    An item's length is unknown until its first layer ends. The deeper layers then run on until each has as many
    segments, so the delayed tail is never cut.
    """
    step, end, max_duration = state.step, scores.shape[-1] - 1, duration_logits.shape[-1]
    layers, previous = torch.arange(scores.shape[1], device=scores.device), state.codes[..., -1]
    duration = sample_durations(duration_logits, sampling, noise)
    durations = torch.cat([duration[:, None], state.durations[:, :-1]], 1)

    # Only the first layer ends the speech, and only after a segment. In a tracking model the transitions do.
    if transition_logits is None:
        ending = scores[..., end:].masked_fill(((layers > 0) | (step == 0))[:, None], -torch.inf)
        scores = torch.cat([scores[..., :end], ending], -1)
    else:
        scores = F.pad(scores[..., :end], (0, 1), value=-torch.inf)
    if sampling.limit_holds:
        excess = (state.run_frames + durations - max_duration).clamp(min=0) * layers.sign()
        scores = scores.scatter_add(
            -1, previous.clamp(max=end)[..., None], -_REPEAT_PENALTY * excess[..., None].float()
        )
    codes = sample_codes(scores, state.codes, sampling, noise)

    chose_end = codes[:, 0] == end if transition_logits is None else state.phoneme >= limits.num_states
    is_at_limit = (state.frames >= limits.max_frames) | (step >= limits.max_segments)
    ends = (state.lengths == UNKNOWN_LENGTH) & (is_at_limit | chose_end)
    lengths, segments = torch.where(ends, step, state.lengths), step - layers
    is_early, is_over = segments < 0, segments >= lengths[:, None]
    durations, has_ended = durations.masked_fill(is_over, 0), is_over[:, 0]
    newest = codes.masked_fill(is_early, end + 1).masked_fill(is_over, end)
    state = state._replace(
        step=step + 1,
        codes=torch.cat([state.codes[..., 1:], newest[..., None]], -1),
        durations=durations,
        run_frames=state.run_frames.masked_fill(codes != previous, 0) + durations,
        frames=state.frames + durations[:, 0],
        lengths=lengths,
        was_cut_off=state.was_cut_off | (ends & ~chose_end),
    )
    if transition_logits is None:
        return state

    given_duration = (duration - 1)[:, None, None].expand(-1, 1, transition_logits.shape[-1])
    transition_logits = transition_logits.gather(1, given_duration)[:, 0]
    transitions = sample_transitions(transition_logits, state.survival, sampling, noise).masked_fill(has_ended, 0)
    moves = transitions > 0
    return state._replace(
        phoneme=state.phoneme + transitions,
        phoneme_frames=(state.phoneme_frames + durations[:, 0]).masked_fill(moves, 0),
        survival=(state.survival * transition_logits.softmax(-1)[:, 0]).masked_fill(moves, 1),
    )


# Each size of a static cache is compiled anew, and each step attends to all of it. So it starts at this size, which
# holds most sentences, and doubles when it is full.
_LEAST_CAPACITY = 256
_LEAST_ROOM = 32


class TorchStepper:
    """Takes the steps of one batch. The first reads the prompt too, and only the later ones are compiled."""

    def __init__(self, model: Any, settings: Settings, prompt: Prompt, limits: Limits) -> None:
        self.sampling, self.prompt, self.limits = settings.sampling, prompt, limits
        self.config, self.length = model.decoder.config, prompt.mask.shape[1]
        self.is_plain = self.config.model_type == "gpt_neox" and self.config._attn_implementation in ("sdpa", "eager")
        has_twin = self.is_plain and model.device.type == "cpu" and model.dtype == torch.float32
        self.model = for_few_rows(model, len(prompt.mask)) if has_twin else model
        self.compiled: Any = None
        if settings.compile_config is not None:
            self.compiled = torch.compile(take_step, **settings.compile_config.to_dict())
            numbers = {
                name: torch.tensor([float(getattr(self.sampling, name))], device=model.device) for name in NUMBERS
            }
            self.sampling = self.sampling.with_inputs(numbers)
        self.is_static = settings.cache_implementation == "static" or self.compiled is not None
        most = self.length + 1 + int(torch.minimum(limits.max_frames, limits.max_segments).max()) + model.num_layers
        self.mask = F.pad(prompt.mask, (0, _capacity(most) - self.length), value=1)
        self.positions = positions_of(self.mask[:, : self.length + 1])
        self.cache: Cache = DynamicCache(config=self.config)
        self.cache.layers = [_RoomyLayer() if type(each) is DynamicLayer else each for each in self.cache.layers]
        if self.is_static:
            can_grow = all(type(layer) is StaticLayer for layer in StaticCache(self.config, most).layers)
            self.capacity = _capacity(self.length + 1 if can_grow else most)
            self.cache = StaticCache(self.config, self.capacity)

    # A small model's time is mostly that of calling torch, which inference mode cuts by a tenth. Its tensors refuse
    # gradients and changes in place, so none of them goes to the user.
    @torch.inference_mode()
    def __call__(
        self, state: State, generator: torch.Generator | None, process: Callable[[torch.Tensor], torch.Tensor] | None
    ) -> Stepped:
        """The next step."""
        is_first = self.prompt.embeddings.shape[1] > 0
        noise = Noise.draw(self.sampling, state.durations, self.prompt.phoneme_states is not None, is_first, generator)
        self.length += 1
        if self.is_static and self.length > self.capacity:
            self._grow()
        inputs = (self.model, self.sampling, self.prompt, self.limits)
        mask = self.mask[..., : self.capacity if self.is_static else self.length]
        if self.compiled is None or is_first or process is not None:
            stepped = take_step(*inputs, state, noise, mask, self.positions, self.cache, process)
        else:
            # A stopping criterion replaces the lengths outside inference mode, and that would compile the step again.
            state = state._replace(lengths=state.lengths.clone())
            stepped = self.compiled(*inputs, state, noise, _compact(mask), self.positions, self.cache)
            if not state.step.is_cpu:
                # A CUDA graph's next run overwrites its outputs.
                stepped = stepped._replace(state=State._make(map(torch.clone, stepped.state)))
        self.positions = self.positions[:, -1:] + 1
        if is_first:
            self._leave_prompt()
        return stepped

    def _leave_prompt(self) -> None:
        """The prompt is in the cache now. For a compiled step, its shapes do not depend on the text."""
        embeddings, mask, codewords, states = self.prompt
        if states is not None and self.compiled is not None:
            places = torch.arange(self.model.config.max_phonemes + 3, device=states.device)
            states = states[:, places.clamp(max=states.shape[1] - 1)]
        self.prompt = Prompt(_compact(embeddings[:, :0]), _compact(mask[:, :0]), codewords, states)
        # With a dynamic cache, transformers reads a 2-D mask from the device. Other decoders may add a window to it.
        if self.is_plain and not self.is_static:
            self.mask = (1 - self.mask[:, None, None]).to(embeddings.dtype) * torch.finfo(embeddings.dtype).min

    def _grow(self) -> None:
        self.capacity *= 2
        layers: Any = self.cache.layers
        self.cache = StaticCache(self.config, self.capacity)
        for index, layer in enumerate(layers):
            if layer.is_initialized:
                self.cache.update(layer.keys, layer.values, index)


class _RoomyLayer(DynamicLayer):
    """A dynamic cache that keeps room to grow. transformers' copies all of itself in each step."""

    rooms: tuple[torch.Tensor, ...] = ()

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        start = self.get_seq_length()
        end = start + key_states.shape[-2]
        if not self.rooms or end > self.rooms[0].shape[-2]:
            whole = super().update(key_states, value_states, *args, **kwargs)
            self.rooms = tuple(F.pad(each, (0, 0, 0, end // 2 + _LEAST_ROOM)) for each in whole)
        else:
            self.rooms[0][..., start:end, :], self.rooms[1][..., start:end, :] = key_states, value_states
        self.keys, self.values = (room[..., :end, :] for room in self.rooms)
        return self.keys, self.values


def _capacity(positions: int) -> int:
    return _LEAST_CAPACITY * 2 ** max(math.ceil(math.log2(positions / _LEAST_CAPACITY)), 0)


def _compact(view: torch.Tensor) -> torch.Tensor:
    # A slice has the strides of the whole, and each new stride would compile the step again.
    return view.clone(memory_format=torch.contiguous_format)
