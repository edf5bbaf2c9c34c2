"""The state of a batch of utterances while they are generated in the delay pattern."""

import torch
from torch.nn import functional as F

from .delay import undo_delay
from .sampling import Sampling, draw_codes, draw_durations, draw_moves
from .steps import Logits

_UNKNOWN = 2**31
# For each frame that a hold lasts past `max_duration`. Two real segments in a row can have one code, so it is finite.
_HOLD_PENALTY = 0.25


class GenerationState:
    """Takes logits step by step, and keeps what is drawn from them valid.

    An item's length is unknown until its first layer ends. The deeper layers then run on until each has as many
    segments, so the delayed tail is never cut.

    Args:
        max_frames: `(batch,)` the first layer ends once an item has this many frames.
        num_places: `(batch,)` for a model that tracks phonemes, it ends when it has moved this far, and not before.
    """

    def __init__(
        self,
        num_layers: int,
        max_frames: torch.Tensor,
        num_places: torch.Tensor,
        sampling: Sampling,
        generator: torch.Generator | None,
    ) -> None:
        self.max_frames, self.num_places, self.sampling, self.generator = max_frames, num_places, sampling, generator
        batch_size, self.step = len(max_frames), 0
        self.max_steps = min(int(max_frames.max()), sampling.max_new_tokens) + num_layers
        self.layers = torch.arange(num_layers, device=max_frames.device)
        self.codes = max_frames.new_zeros(batch_size, num_layers, self.max_steps)
        self.durations = max_frames.new_zeros(batch_size, self.max_steps)
        self.moves = max_frames.new_zeros(batch_size, self.max_steps)
        self.stay_chance = torch.ones_like(max_frames, dtype=torch.float32)
        self.held_frames = max_frames.new_zeros(batch_size, num_layers)
        self.lengths = torch.full_like(max_frames, _UNKNOWN)
        self.was_cut_off = torch.zeros_like(max_frames, dtype=torch.bool)
        self.was_stopped = self.was_cut_off.clone()

    def advance(self, step_logits: Logits) -> None:
        """Draw one step."""
        code_logits, duration_logits = step_logits.codes[:, -1], step_logits.durations[:, -1]
        step, end, max_duration = self.step, code_logits.shape[-1] - 1, duration_logits.shape[-1]
        segments = step - self.layers
        self.durations[:, step] = draw_durations(duration_logits.float(), self.sampling, self.generator)
        durations, previous = self.durations[:, segments.clamp(min=0)], self.codes[..., max(step - 1, 0)]

        logits = code_logits.float().clone()
        # Only the first layer ends the speech, and only after a segment. In a tracking model the moves do.
        may_end = step > 0 and step_logits.moves is None
        logits[:, int(may_end) :, end] = -torch.inf
        if self.sampling.limit_holds:
            penalty = -_HOLD_PENALTY * (self.held_frames + durations - max_duration).clamp(min=0) * (self.layers > 0)
            logits.scatter_add_(-1, previous.clamp(max=end)[..., None], penalty[..., None])
        codes = draw_codes(logits, self.codes[..., :step], self.sampling, self.generator)

        is_running, chose_end = self.lengths == _UNKNOWN, codes[:, 0] == end
        if step_logits.moves is not None:
            chose_end = self.moves.sum(-1) >= self.num_places
            self._draw_move(step_logits.moves[:, -1])
        is_at_limit = (self.durations[:, :step].sum(-1) >= self.max_frames) | (step >= self.sampling.max_new_tokens)
        self.was_cut_off |= is_running & is_at_limit & ~chose_end
        self.lengths = self.lengths.masked_fill(is_running & (is_at_limit | chose_end), step)

        self.held_frames = torch.where(segments < 0, 0, torch.where(codes == previous, self.held_frames, 0) + durations)
        self.codes[..., step] = codes.masked_fill(segments < 0, end + 1).masked_fill(
            segments >= self.lengths[:, None], end
        )
        self.durations[:, step] *= step < self.lengths
        self.moves[:, step] *= step < self.lengths
        self.step += 1

    def stop(self, items: torch.Tensor) -> None:
        """End the `(batch,)` items after the segment that was just begun. Their deeper layers still finish."""
        stops = items & (self.lengths == _UNKNOWN)
        self.was_stopped |= stops
        self.lengths = self.lengths.masked_fill(stops, self.step)

    def _draw_move(self, logits: torch.Tensor) -> None:
        """From `(batch, max_duration, moves)` logits, given the duration that this step has drawn."""
        items = torch.arange(len(logits), device=logits.device)
        logits = logits[items, self.durations[:, self.step] - 1].float()
        moves = self.moves[:, self.step] = draw_moves(logits, self.stay_chance, self.sampling, self.generator)
        self.stay_chance = torch.where(moves == 0, self.stay_chance * logits.softmax(-1)[:, 0], 1)

    def last_codes(self, count: int, not_started: int) -> torch.Tensor:
        """`(batch, layers, count)`: the latest steps, as the model's next input."""
        latest = self.codes[..., max(self.step - count, 0) : self.step]
        return F.pad(latest, (count - latest.shape[-1], 0), value=not_started)

    def is_done(self) -> bool:
        """Whether every layer of every item has all its segments. This alone waits for the device."""
        return bool((self.lengths + len(self.layers) - 1 <= self.step).all())

    def tokens(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Codes and durations, both `(batch, layers, segments)`."""
        codes = undo_delay(self.codes, self.lengths)
        return codes, self.durations[:, None, : codes.shape[-1]].expand_as(codes).contiguous()

    def newest_segment(self) -> torch.Tensor | None:
        """`(batch, layers + 1)`: the codes and the duration of the segment that the last step made whole, if any."""
        index = self.step - len(self.layers)
        if index < 0 or not (durations := self.durations[:, index, None]).any():
            return None
        return torch.cat([self.codes[:, self.layers, index + self.layers] * durations.sign(), durations], -1)

    def stop_reasons(self) -> list[str]:
        """For each item, as in `LaceSpeechOutput`."""
        flags = zip(self.was_stopped.tolist(), self.was_cut_off.tolist(), strict=True)
        return ["stopped" if was_stopped else "length" if was_cut_off else "end" for was_stopped, was_cut_off in flags]
