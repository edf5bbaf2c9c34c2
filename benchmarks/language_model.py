"""How well a small language model predicts plain, aligned and flat tokens, and what one wrong id costs in each."""

import argparse
import math
import tempfile
from collections.abc import Iterator
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from pystoi import stoi
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments, set_seed

import lace_hf
from lace_hf.evaluation.corpus import Corpus
from lace_hf.evaluation.metrics import MetricModels
from lace_hf.evaluation.runner import Evaluator
from lace_hf.evaluation.systems import Codec
from lace_hf.utils import markdown_table

from .timing import race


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
        tokens = lace_hf.union_align(tokens) if stream.is_aligned else tokens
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
    size, layers, rate = codec.config.codebook_size, stream.options["num_quantizers"], codec.config.sampling_rate
    random, kept, shifts, stois = np.random.default_rng(0), [], [], []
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
        halves = [codec.decode(**each).audio_values[0, 0, -len(clip) // 2 :].numpy() for each in tokens]
        stois.append([stoi(clip[-len(clip) // 2 :].numpy(), audio, rate) for audio in halves])
    both = " → ".join(f"{mean:.3f}" for mean in np.mean(stois, 0))
    return [f"{100 * fmean(kept):.0f}", both, f"{1000 * fmean(shifts):.0f}", f"{1000 * max(shifts):.0f}"]


def ids_per_second(size: int) -> str:
    """Of flattening and unflattening, on a clip of 1,000 ids."""
    ids = torch.cat([size * torch.arange(8), torch.randint(8 * size, (992,))])
    tokens = lace_hf.unflatten_tokens(ids, size, 8)
    runs = {
        "Flattening": lambda: lace_hf.flatten_tokens(tokens, size),
        "Unflattening": lambda: lace_hf.unflatten_tokens(ids, size, 8),
    }
    return " ".join(f"{name}: {1e-3 / each:.1f} million ids a second." for name, each in race(runs, 99).items())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("training", help="a folder of speech")
    parser.add_argument("held_out", help="another, by other speakers")
    parser.add_argument("--epochs", type=float, default=1)
    arguments = parser.parse_args()
    small, rows, harm = lace_hf.load_codec("lace-small"), [], []
    speech = [
        list(pieces(Corpus(each), small.config.sampling_rate)) for each in (arguments.training, arguments.held_out)
    ]
    evaluator = Evaluator(Corpus(arguments.held_out, limit=24), ["pesq", "mos"], MetricModels())
    for name, each in STREAMS.items():
        seen, unseen = (to_ids(small, part, each) for part in speech)
        scores = evaluator.run(Codec(small, each.options))["metrics"]
        bits = held_out_bits(seen, unseen, arguments.epochs) / len(unseen)
        quality = [f"{scores[metric]['value']:.2f}" for metric in ("pesq", "mos")]
        rows.append([name, *quality, *(f"{x / PIECE_SECONDS:.0f}" for x in (fmean(map(len, unseen)), bits))])
        harm.append([name, *with_a_wrong_id(small, speech[1], each)])
    print(markdown_table(["tokens", "PESQ", "MOS (predicted)", "ids/s", "held-out bits/s"], rows), end="\n\n")
    print(markdown_table(["tokens", "codes kept (%)", "STOI", "mean shift (ms)", "largest (ms)"], harm), end="\n\n")
    print(f"Trained on {len(speech[0]) * PIECE_SECONDS / 60:.0f} minutes.", ids_per_second(small.config.codebook_size))
