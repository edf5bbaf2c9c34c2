"""How much a text model learns of speech in a short run, for several ways to start the embeddings of the audio ids."""

import argparse
import math
import tempfile
from collections.abc import Callable

import datasets
import torch
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, PreTrainedModel, Trainer, TrainingArguments, set_seed

from lace_hf import LaceLMProcessor
from lace_hf.data.token_sets import read_tokens
from lace_hf.lm.vocabulary import add_embeddings, codeword_directions
from lace_hf.utils import markdown_table


def at_random(processor: LaceLMProcessor, model: PreTrainedModel) -> None:
    """With the mean and the spread that `resize_model` gives."""
    vocabulary = processor.vocabulary
    add_embeddings(model, vocabulary, F.normalize(torch.randn(vocabulary.added.stop - vocabulary.offset, 512)))


def shuffled(processor: LaceLMProcessor, model: PreTrainedModel) -> None:
    """As `resize_model`, but each code starts from another codeword of its layer. So only the layer is known."""
    directions, layout = codeword_directions(processor.codec, processor.vocabulary), processor.vocabulary.layout
    for layer in directions[: layout.first_wait].split(layout.codebook_size):
        layer.copy_(layer[torch.randperm(len(layer))])
    add_embeddings(model, processor.vocabulary, directions)


STARTS: dict[str, Callable[[LaceLMProcessor, PreTrainedModel], object]] = {
    "`resize_model`, from the codewords": LaceLMProcessor.resize_model,
    "the same, with each layer's codewords shuffled": shuffled,
    "at random": at_random,
    "transformers' default, at the mean": lambda processor, model: model.resize_token_embeddings(
        len(processor.tokenizer)
    ),
}


def examples(processor: LaceLMProcessor, folder: str, clips: int, ids: int) -> datasets.Dataset:
    """The beginnings of some clips, without their texts."""
    rows = read_tokens(folder)[0].shuffle(0).filter(lambda row: len(row["input_ids"]) > ids).take(clips)
    batch = processor(audio_ids=[each[:ids] for each in rows["input_ids"]], padding=False)
    labels = [[-100] * (len(each) - ids) + each[-ids:] for each in batch["input_ids"]]
    return datasets.Dataset.from_dict({**batch, "labels": labels})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("training", help="a token set with flat ids")
    parser.add_argument("held_out", help="another, by other speakers")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--clips", type=int, default=120, help="to train on, one in each step")
    parser.add_argument("--ids", type=int, default=192, help="of each clip")
    arguments = parser.parse_args()
    processor, table = LaceLMProcessor.from_token_set(arguments.training, arguments.model), []
    seen = examples(processor, arguments.training, arguments.clips, arguments.ids)
    unseen = examples(processor, arguments.held_out, 24, arguments.ids)
    for name, start in STARTS.items():
        set_seed(0)
        start(processor, model := AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32))
        with tempfile.TemporaryDirectory() as folder:
            sizes = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1, "num_train_epochs": 1}
            settings = TrainingArguments(folder, learning_rate=5e-4, save_strategy="no", report_to="none", **sizes)  # type: ignore[arg-type]
            (trainer := Trainer(model, settings, processor, seen)).train()  # type: ignore[arg-type]
            table.append([name, f"{trainer.evaluate(unseen)['eval_loss'] / math.log(2):.2f}"])
    print(markdown_table(["new embeddings", "held-out bits for each id"], table))
