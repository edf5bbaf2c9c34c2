"""Real `accelerate launch` runs."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from .helpers import ROOT


@contextmanager
def launched(script, *arguments, processes=1):
    """Start a run on the CPU, and kill all of it on leaving."""
    flags = ["--num_processes", "1"]
    if processes > 1:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        # Despite its name, this flag is how Accelerate starts several processes without MPI.
        flags = ["--multi_gpu", "--num_processes", str(processes), "--main_process_port", str(port)]
    command = [sys.executable, "-m", "accelerate.commands.launch", *flags, *(["--cpu"] * (processes == 1))]
    environment = {"ACCELERATE_USE_CPU": "true", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    environment |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with subprocess.Popen(
        [*command, *map(str, (script, *arguments))],
        cwd=ROOT,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            # Each of several processes gets a group of its own, so a signal to ours would miss them.
            with suppress(psutil.NoSuchProcess):
                for each in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        each.kill()


def launch(script, *arguments, processes=1, succeeds=True):
    """Run to the end, and return what was printed. A hang fails the test."""
    with launched(script, *arguments, processes=processes) as process:
        printed = process.communicate(timeout=400)[0]
    assert (process.returncode == 0) == succeeds, printed[-5000:]
    return printed


def tracked(output_dir):
    """The TensorBoard log of a run."""
    return EventAccumulator(str(output_dir / "logs")).Reload()


def curve(output_dir, name):
    return [event.value for event in tracked(output_dir).Scalars(name)]
