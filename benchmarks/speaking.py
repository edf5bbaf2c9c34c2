"""What calls cost a language model in LACE's flat ids and in plain Mimi's: ids to train on, and time to generate."""

import argparse
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import lace_hf
from lace_hf.evaluation.corpus import Corpus
from lace_hf.utils import markdown_table

from .timing import hardware

OPTIONS = {"plain Mimi": {"num_quantizers": 8}, "LACE": {}}


def time_to_say(processor: lace_hf.LaceLMProcessor, name: str, text: str, sequence: torch.Tensor) -> list[float]:
    """CPU seconds to generate `(ids,)` from their text, and to decode them. The model runs, but is told each id."""
    model: Any = processor.resize_model(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))

    def dictate(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return scores.index_fill(1, sequence[ids.shape[1]], torch.inf)

    start = time.process_time()
    ids = model.generate(**processor(text), logits_processor=[processor.logits_processor(), dictate])
    generated = time.process_time()
    processor.batch_decode(ids)
    if not ids[0].equal(sequence):
        raise ValueError("The call does not fit the model's context.")
    return [generated - start, time.process_time() - generated]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calls", help="a folder of calls with their texts; the shortest is timed")
    parser.add_argument("--split", help="a subfolder")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    mimi = lace_hf.load_codec("kyutai/mimi")
    rows = []
    rate = mimi.config.sampling_rate
    calls = sorted(Corpus(arguments.calls, arguments.split).clips(rate), key=lambda clip: len(clip.audio))
    texts = [call.text for call in calls]
    clips = [call.audio for call in calls]
    for name, options in OPTIONS.items():
        processor = lace_hf.LaceLMProcessor.from_codec(mimi, arguments.model, **options)
        ids = processor(texts, clips, rate, output_labels=True, padding=False)["input_ids"]
        seconds = time_to_say(processor, arguments.model, texts[0], torch.tensor(ids[0]))
        rows.append([name, f"{sum(map(len, ids)):,}", f"{len(ids[0]):,}", *(f"{each:.1f}" for each in seconds)])
    print(markdown_table(["ids", "training tokens", "of the timed call", "generating (CPU s)", "decoding"], rows))
    durations = [len(clip) / rate for clip in clips]
    print(f"\n{len(calls)} calls of {sum(durations):.0f} s, and a timed one of {durations[0]:.0f} s.")
    print(hardware())


if __name__ == "__main__":
    main()
