"""Where models run: devices, the processes of `accelerate launch`, and ONNX Runtime. Each is imported on first use."""

import os
from contextlib import nullcontext
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from .utils import needs_extra

Movable = TypeVar("Movable", bound=Any)


def to_device(values: Movable, device: "torch.device | str") -> Movable:
    """A tensor or tokens on the device. Only a copy to CUDA does not wait, as it has read its source on returning.

    Apple's GPU reads the source later, when a temporary may have been freed.
    """
    return values.to(device, non_blocking=str(device).startswith("cuda"))


if TYPE_CHECKING:
    import torch
    from accelerate import PartialState

PATIENCE = timedelta(hours=24)
"""How long a process waits for the others. One of them may be downloading a corpus."""


class _Alone:
    """What we use of `PartialState`. To make a real one would fix the device of the caller's own `Accelerator`."""

    num_processes = 1
    process_index = 0
    is_main_process = True
    main_process_first = local_main_process_first = nullcontext

    def wait_for_everyone(self) -> None: ...

    def destroy_process_group(self) -> None: ...


def processes() -> "PartialState | _Alone":
    """The processes that `accelerate launch` started, or this one alone."""
    with needs_extra("train"):
        from accelerate import PartialState
        from accelerate.utils import get_cpu_distributed_information

    if get_cpu_distributed_information().world_size == 1:
        return _Alone()
    # Unless it is told to use CPUs, Accelerate lets each process without a GPU believe that it is alone.
    return PartialState(cpu=not _may_use_gpu(), timeout=PATIENCE)


def launched_rank() -> tuple[int, int]:
    """This process's number among those that a launcher started, and how many they are. It waits for none of them."""
    with needs_extra("train"):
        from accelerate.utils import get_cpu_distributed_information

    launched = get_cpu_distributed_information()
    return launched.rank, launched.world_size


def choose_device(name: str | None = None) -> "torch.device":
    """The device that is named, or else the GPU that `accelerate launch` gives this process, or else the CPU.

    Under the launcher, a plain `cuda` is this process's own GPU too. This waits for no other process.
    """
    import torch

    # `accelerate launch` sets the first variable even for one process, which gets no rank. torchrun sets only a rank.
    is_launched = "ACCELERATE_DYNAMO_BACKEND" in os.environ or "LOCAL_RANK" in os.environ
    if name in (None, "cuda") and is_launched and _may_use_gpu():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    return torch.device(name or "cpu")


def _may_use_gpu() -> bool:
    import torch

    return torch.cuda.is_available() and os.environ.get("ACCELERATE_USE_CPU", "").lower() not in ("1", "true")


def open_graph(path: str | os.PathLike[str]) -> Any:
    """An `onnxruntime.InferenceSession` on the CPU. It has as many threads as torch."""
    import torch

    with needs_extra("onnx"):
        import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    # Between runs, and while the codec decodes, the cores belong to torch.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        return onnxruntime.InferenceSession(os.fspath(path), options, providers=["CPUExecutionProvider"])
    except Exception as error:  # Those of ONNX Runtime have no other base.
        raise ValueError(f"ONNX Runtime cannot open {path}: {str(error).splitlines()[0]}") from error
