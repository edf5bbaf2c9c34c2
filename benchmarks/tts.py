"""The paper-size TTS model, with random weights: a training step, and generation at three segment rates."""

import argparse
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from transformers import CompileConfig

import lace_hf
from lace_hf.tts.sequences import Decoded
from lace_hf.utils import markdown_table

from .backbones import speech
from .timing import hardware, now, race

TEXT = "Each layer of the codec decides for itself which frames belong together."
# Cycles of durations that give these segments per second, at 75 frames/s.
RATES = {75.0: [1], 52.5: [1, 2, 1, 2, 1, 2, 1], 37.5: [2]}


def paper_model(device: str) -> lace_hf.LaceTTSForCausalLM:
    codec = lace_hf.load_codec("lace-mini")
    codec.config = codec.config.changed(num_quantizers=32, compression_rate=0.7, anchor_layer=2)
    return lace_hf.LaceTTSForCausalLM.from_codec(codec).to(device)


def training_step(model: lace_hf.LaceTTSForCausalLM) -> str:
    tokens = lace_hf.union_align(model.codec.encode(0.1 * torch.randn(1, 1, 24_000)))
    inputs = {**model.config.processor()(TEXT), "audio_codes": tokens.audio_codes, "durations": tokens.durations}
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    with torch.no_grad():
        before = model.eval()(**inputs, labels=tokens.audio_codes).loss
    model.train()(**inputs, labels=tokens.audio_codes).loss.backward()
    # Adam's first step moves every weight by its whole rate, so this is a rate from early in the warm-up.
    torch.optim.Adam(trained, 1e-6).step()
    model.eval().zero_grad()
    with torch.no_grad():
        after = model(**inputs, labels=tokens.audio_codes).loss
    size = sum(parameter.numel() for parameter in trained) / 1e6
    return f"{size:.0f} M parameters. One Adam step on one clip takes its loss from {before:.2f} to {after:.2f}."


def never_end(model: lace_hf.LaceTTSForCausalLM) -> None:
    model.codes.head.bias.data.view(model.num_layers, -1)[:, -1] = -1e4


@contextmanager
def steered(model: lace_hf.LaceTTSForCausalLM, durations: list[int]) -> Iterator[list[float]]:
    """Make the model speak at a set rate and never end. Yields the start and end times of its decoder's calls."""
    cycle = itertools.cycle(durations)
    marks = []
    never_end(model)
    choices = torch.eye(model.max_duration, device=model.device)
    predict_steps = model.predict_steps

    def timed_steps(*inputs: Any) -> Decoded:
        decoded = predict_steps(*inputs)
        marks.append(now())
        forced = decoded.logits.durations + 1e4 * choices[next(cycle) - 1]
        return decoded._replace(logits=decoded.logits._replace(durations=forced))

    hook = model.decoder.register_forward_pre_hook(lambda *_: marks.append(now()))
    model.predict_steps = timed_steps  # type: ignore[method-assign,assignment]
    yield marks
    hook.remove()
    del model.predict_steps


def generation(model: lace_hf.LaceTTSForCausalLM, seconds: float) -> str:
    """On a CPU, where a call's time is the time of its work."""
    inputs = model.config.processor()(TEXT, speech(3)[0, 0], 24_000)
    rows = []
    # The first run only warms up.
    for rate, durations in {0.0: [4], **RATES}.items():
        with steered(model, durations) as marks:
            start = now()
            output = model.generate(**inputs, max_new_tokens=max(round(seconds * rate), 1), seed=0)
            elapsed = now() - start
        # The first two marks are those of the prompt.
        inside = sum(marks[3::2]) - sum(marks[2::2])
        whole = marks[-1] - marks[1]
        spoken = len(output["audio"][0]) / 24_000
        steps = len(marks) // 2 - 1
        rows.append(
            [f"{rate:g}", f"{elapsed / spoken:.2f}", f"{1000 * inside / steps:.1f}", f"{whole / inside - 1:.1%}"]
        )
    return markdown_table(["segments/s", "real-time factor", "ms per bare step", "the loop adds"], rows[1:])


def compiled_generation(model: lace_hf.LaceTTSForCausalLM, seconds: float) -> str:
    """On any device. Durations are left to chance, so that nothing but the compiled step is in the loop."""
    inputs: dict[str, Any] = {**model.config.processor()(TEXT), "compile_config": CompileConfig(fullgraph=True)}
    never_end(model)
    model.duration_head.bias.data[0] = 1e4
    runs = {f"{rate:g}": partial(model.generate, **inputs, max_new_tokens=round(seconds * rate)) for rate in RATES}
    rows = ([rate, f"{each / seconds:.3f}"] for rate, each in race(runs, rounds=3).items())
    return markdown_table(["segments/s", "real-time factor, compiled"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="a GPU is timed with the compiled step, in bfloat16")
    parser.add_argument("--seconds", type=float, default=4.0, help="of speech to generate at each rate")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    tts = paper_model(arguments.device)
    print(hardware(arguments.device), training_step(tts), sep="\n\n", end="\n\n")
    if arguments.device == "cpu":
        print(generation(tts, arguments.seconds))
    else:
        tts.bfloat16().codec.float()
        print(compiled_generation(tts, arguments.seconds))


if __name__ == "__main__":
    main()
