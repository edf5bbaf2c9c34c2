"""How well a small language model predicts plain, aligned and flat tokens, and what one wrong id costs in each."""

import argparse
import math
import tempfile
from collections.abc import Iterator
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments, set_seed

import lace_hf
from lace_hf.evaluation.corpus import Corpus
from lace_hf.evaluation.metrics import MetricModels
from lace_hf.evaluation.runner import Evaluator
from lace_hf.evaluation.systems import Codec
from lace_hf.utils import markdown_table


class Stream(NamedTuple):
    """A way to turn speech into ids."""

    options: dict[str, Any]
    is_aligned: bool = False


STREAMS = {
    "plain RVQ": Stream({"compression_rate": 1, "num_quantizers": 3}),
    "aligned LACE": Stream({"compression_rate": 0.5, "num_quantizers": 4, "anchor_layer": 2}, is_aligned=True),
    "flat LACE": Stream({"compression_rate": 0.4, "num_quantizers": 4}),
}
PIECE_SECONDS = 2
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}


def pieces(corpus: Corpus, rate: int) -> Iterator[torch.Tensor]:
    """All of one length, so that a training step has the same speech whatever the tokens."""
    for clip in corpus.clips(rate):
        parts = torch.from_numpy(clip.audio).split(PIECE_SECONDS * rate)
        yield from (part for part in parts if len(part) == PIECE_SECONDS * rate)


def to_ids(codec: lace_hf.LaceCodecModel, audio: list[torch.Tensor], stream: Stream) -> list[torch.Tensor]:
    ids = []
    for batch in tqdm(torch.stack(audio)[:, None].split(16), leave=False):
        tokens = codec.encode(batch, batched=True, **stream.options)
        if stream.is_aligned:
            tokens = lace_hf.union_align(tokens)
        ids += lace_hf.flatten_tokens(tokens, codec.config.codebook_size)
    return ids


def held_out_bits(training: list[torch.Tensor], held_out: list[torch.Tensor], epochs: float) -> float:
    """The vocabulary ends at the largest id in use, so plain tokens do not pay for waits that they never have."""
    start = 1 + max(int(ids.max()) for ids in training + held_out)

    def collate(rows: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        labels = pad_sequence([torch.cat([torch.tensor([start]), ids]) for ids in rows], True, -100)
        return {"input_ids": labels.clamp(min=0), "labels": labels}

    set_seed(0)
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=start + 1, **SIZES))  # type: ignore[arg-type]
    with tempfile.TemporaryDirectory() as folder:
        settings = {"learning_rate": 3e-3, "warmup_steps": 20, "save_strategy": "no", "report_to": "none"}
        arguments = TrainingArguments(folder, num_train_epochs=epochs, remove_unused_columns=False, **settings)  # type: ignore[arg-type]
        Trainer(model, arguments, collate, training).train()  # type: ignore[arg-type]
    with torch.no_grad():
        losses = (float(model.eval().cpu()(**collate([ids])).loss) * len(ids) for ids in held_out)
        return sum(losses) / math.log(2)


def with_a_wrong_id(codec: lace_hf.LaceCodecModel, clips: list[torch.Tensor], stream: Stream) -> list[str]:
    """Replace one id in the first quarter of each clip with any other, and compare the second halves."""
    size = codec.config.codebook_size
    layers = stream.options["num_quantizers"]
    random = np.random.default_rng(0)
    kept = []
    shifts = []
    for clip in tqdm(clips, leave=False):
        (right,) = to_ids(codec, [clip], stream)
        wrong = right.clone()
        wrong[random.integers(layers, len(right) // 4)] = random.integers(layers * size + codec.config.max_duration)
        tokens = [lace_hf.unflatten_tokens(ids, size, layers) for ids in (right, wrong)]
        # The halves are counted from the end, as a wrong id may shift what follows it.
        before, after = map(lace_hf.expand_codes, tokens)
        half = before.shape[-1] // 2
        kept.append(float((before[..., -half:] == after[..., -half:]).float().mean()))
        shifts.append(abs(after.shape[-1] - before.shape[-1]) / codec.config.frame_rate)
    return [f"{100 * fmean(kept):.0f}", f"{1000 * fmean(shifts):.0f}", f"{1000 * max(shifts):.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("training", help="a folder of speech")
    parser.add_argument("held_out", help="another, by other speakers")
    parser.add_argument("--epochs", type=float, default=1)
    arguments = parser.parse_args()
    codec = lace_hf.load_codec("lace-small")
    training = list(pieces(Corpus(arguments.training), codec.config.sampling_rate))
    held_out = list(pieces(Corpus(arguments.held_out), codec.config.sampling_rate))
    evaluator = Evaluator(Corpus(arguments.held_out, limit=24), ["pesq", "mos"], MetricModels())
    rows = []
    harm = []
    for name, stream in STREAMS.items():
        scores = evaluator.run(Codec(codec, stream.options))["metrics"]
        quality = [f"{scores[metric]['value']:.2f}" for metric in ("pesq", "mos")]
        unseen = to_ids(codec, held_out, stream)
        bits = held_out_bits(to_ids(codec, training, stream), unseen, arguments.epochs)
        seconds = len(held_out) * PIECE_SECONDS
        rows.append([name, *quality, f"{sum(map(len, unseen)) / seconds:.0f}", f"{bits / seconds:.0f}"])
        harm.append([name, *with_a_wrong_id(codec, held_out, stream)])
    print(markdown_table(["tokens", "PESQ", "MOS (predicted)", "ids/s", "held-out bits/s"], rows), end="\n\n")
    print(markdown_table(["tokens", "codes kept (%)", "mean shift (ms)", "largest (ms)"], harm), end="\n\n")
    print(f"Trained on {len(training) * PIECE_SECONDS / 60:.0f} minutes.")


if __name__ == "__main__":
    main()
