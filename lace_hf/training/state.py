"""The weights, optimizers and loss scale of a run, in the files of Accelerate's `save_state`.

That method itself will not do. cuDNN makes an LSTM's weights views of one buffer, and it saves only one tensor of each.
"""

import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from ..migrations import lost_weights

_WEIGHTS = "model.safetensors"
_SCALER = "scaler.pt"


@dataclass(frozen=True)
class TrainingState:
    """All that a step changes. Every process holds the same, and there is no random state: each batch is seeded."""

    task: torch.nn.Module
    optimizers: list[torch.optim.Optimizer]
    scaler: torch.amp.GradScaler | None

    def save(self, folder: Path) -> None:
        """Write it into an existing folder."""
        for index, optimizer in enumerate(self.optimizers):
            torch.save(optimizer.state_dict(), _optimizer_file(folder, index))
        if self.scaler is not None:
            torch.save(self.scaler.state_dict(), folder / _SCALER)
        copies = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in self.task.state_dict().items()}
        save_file(copies, folder / _WEIGHTS, {"format": "pt"})
        # safetensors makes a file that only its owner may read.
        shutil.copymode(_optimizer_file(folder, 0), folder / _WEIGHTS)

    def load(self, folder: Path) -> None:
        """Take up the state in a checkpoint, whatever device wrote it."""
        weights = load_file(folder / _WEIGHTS)
        if dropped := self.task.state_dict().keys() - weights.keys():
            weights |= lost_weights(dropped, load_file(folder / "model" / _WEIGHTS))
        self.task.load_state_dict(weights)
        for index, optimizer in enumerate(self.optimizers):
            optimizer.load_state_dict(torch.load(_optimizer_file(folder, index), "cpu", weights_only=True))
        # The launcher may choose float16 for a run that began without it.
        if self.scaler is not None and (folder / _SCALER).exists():
            self.scaler.load_state_dict(torch.load(folder / _SCALER, weights_only=True))


def _optimizer_file(folder: Path, index: int) -> Path:
    return folder / (f"optimizer_{index}.bin" if index else "optimizer.bin")
