"""Every speed target for a GPU in one run, and a profile of a training step of each of the paper's two recipes."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import MimiModel

import lace_hf
from lace_hf.cli.main import run
from lace_hf.data.batches import batches_by_length
from lace_hf.evaluation.corpus import Corpus
from lace_hf.quantization.segments import stack_padded

from .timing import hardware, race

# ESPnet's DAC with random weights, which take as long as the published ones.
_RANDOM_DAC = (
    "config={backbone_type: seanet, latent_size: 512, backbone_config: "
    "{activation: snake, num_residual_layers: 3, residual_kernel_size: 7, use_causal_conv: false}}"
)


def benchmark(target: str, *words: str) -> None:
    """Run another benchmark in a process of its own, so that one that fails costs the others nothing."""
    print(f"\n## {target}\n", flush=True)
    subprocess.run([sys.executable, "-m", *words], check=False)


@torch.no_grad()
def corpus(data: str, device: str) -> None:
    """Ours reads the clips and writes a token set. That of transformers gets them in memory, in the same batches."""
    theirs = MimiModel.from_pretrained("kyutai/mimi").to(device)  # type: ignore[arg-type]
    ours = lace_hf.load_codec("kyutai/mimi").to(device)
    rate = theirs.config.sampling_rate
    clips = [torch.from_numpy(clip.audio) for clip in Corpus(data).clips(rate)]

    def with_transformers() -> None:
        for batch in batches_by_length([len(clip) / rate for clip in clips], None):
            audio = stack_padded([clips[index] for index in batch])[:, None].to(device)
            theirs.encode(audio, num_quantizers=8)[0].cpu()

    def with_ours() -> None:
        with tempfile.TemporaryDirectory() as folder:
            lace_hf.tokenize_corpus(data, folder, ours)

    times = race({"theirs": with_transformers, "ours": with_ours}, rounds=1)
    seconds = sum(map(len, clips)) / rate
    own = seconds / times["ours"]
    peer = seconds / times["theirs"]
    print(f"Times real time: {own:.0f} against {peer:.0f}, a ratio of {own / peer:.2f}.")


def profile(recipe: str, *settings: str) -> None:
    """Where the time of a rehearsal goes. It is mostly training steps, with a validation and a save."""
    print(f"\n## A training step of {recipe}\n", flush=True)
    with torch.profiler.profile() as profiler:
        run(["train", recipe, "--check", "data.workers=0", *settings])
    order = "self_device_time_total" if torch.cuda.is_available() else "self_cpu_time_total"
    print(profiler.key_averages().table(sort_by=order, row_limit=20, max_name_column_width=40))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder of speech with its texts")
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    data = arguments.data
    device = arguments.device
    if device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device.")
    print(hardware(device))
    on_device = ("--device", device)
    plain = ("--models", "mimi", "--threads", "1", "--rounds", "9")
    benchmark("Plain Mimi: twice as fast as in transformers", "benchmarks.backbones", *plain, *on_device)
    benchmark("256 live streams: under 80 ms a chunk", "benchmarks.streams", "--streams", "256", *on_device)
    benchmark("The paper's TTS model: a real-time factor under 0.05", "benchmarks.tts", *on_device)
    benchmark("What batches change", "benchmarks.batching", data, "--model", "kyutai/mimi", *on_device)
    print("\n## A corpus with our defaults: no slower than batches of plain Mimi in transformers\n")
    corpus(data, device)
    with tempfile.TemporaryDirectory() as folder:
        tokens = Path(folder, "tokens")
        output = f"output_dir={Path(folder, 'run')}"
        profile("lace-dac", "model=null", _RANDOM_DAC, f"data.source={data}", output)
        options = "--segmenter dp --num-quantizers 32 --compression-rate 0.7 --anchor-layer 2"
        run(["tokenize", data, str(tokens), *options.split()])
        profile("tts-lace-0.7-anchor-2", f"data.tokens={tokens}", output)


if __name__ == "__main__":
    main()
