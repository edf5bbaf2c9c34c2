"""Copying to a device."""

from typing import Any, TypeVar

import torch

Movable = TypeVar("Movable", bound=Any)


def to_device(values: Movable, device: torch.device | str) -> Movable:
    """A tensor or tokens on the device. Only a copy to CUDA does not wait, as it has read its source on returning.

    Apple's GPU reads the source later, when a temporary may have been freed.
    """
    return values.to(device, non_blocking=torch.device(device).type == "cuda")
