"""The voice agent of the guide, on plain Mimi's ids and on LACE's: trained, converted, and served by llama.cpp."""

import argparse
import itertools
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from statistics import mean, median
from typing import Any, NamedTuple

import numpy as np
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import lace_hf
from lace_hf.audio import read_mono
from lace_hf.utils import markdown_table

from .speaking import OPTIONS

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
RATE = 24_000
Pair = tuple[dict[str, Any], dict[str, Any]]


class Answer(NamedTuple):
    """The seconds count from the caller's last sample."""

    text: str
    prompt_ids: int
    first_sound: float
    last_sound: float


def pairs_of(call: str) -> list[Pair]:
    """Each of the caller's turns, with the agent's answer."""
    turns = []
    for speaker, rows in itertools.groupby(lace_hf.load_speech(call), lambda row: row["speaker_id"]):
        spans = [row["audio"] for row in rows]
        audio = {"type": "audio", "audio": spans[0] | {"end": spans[-1]["end"]}}
        turns.append({"role": "user" if speaker == "caller" else "assistant", "content": [audio]})
    return [pair for pair in itertools.pairwise(turns) if pair[0]["role"] == "user"]


def train(processor: lace_hf.LaceLMProcessor, pairs: list[Pair], folder: Path) -> None:
    model = processor.resize_model(AutoModelForCausalLM.from_pretrained(NAME, dtype="float32"))
    rows: Any = [processor.encode_rows({"messages": pair}) for pair in pairs]
    arguments = TrainingArguments(str(folder), num_train_epochs=20, per_device_train_batch_size=1, learning_rate=5e-4)
    arguments.set_save("no")
    trainer = Trainer(model, arguments, processor.collate, rows, processing_class=processor)  # type: ignore[arg-type]
    trainer.train()
    trainer.save_model()


@contextmanager
def serving(model: Path) -> Iterator[int]:
    """The port on this machine of a server that otherwise has its default flags."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["llama-server", "-m", str(model), "--port", str(port)]
    with model.with_suffix(".log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            while server.poll() is None and not is_ready(port):
                time.sleep(0.2)
            yield port
        finally:
            server.terminate()


def is_ready(port: int) -> bool:
    with suppress(OSError), closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def ask(processor: lace_hf.LaceLMProcessor, port: int, turn: dict[str, Any]) -> Answer:
    """The caller's speech is coded while it is spoken, so only its last chunk is waited for."""
    encoder = processor.live_encoder()
    samples = read_mono(turn["content"][0]["audio"], RATE)
    heard = encoder.push(samples[:-1])
    start = time.perf_counter()
    heard += encoder.push(samples[-1:]) + encoder.flush()
    question = [{"role": "user", "content": [{"type": "audio", "ids": heard}]}]
    prompt = processor.apply_chat_template(question, add_generation_prompt=True)

    decoder = processor.live_decoder()
    text = ""
    sounds = []
    request = {"prompt": prompt, "max_tokens": 1000, "temperature": 0, "stream": True}
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(request), {"Content-Type": "application/json"})
        for line in connection.getresponse():
            if line.startswith(b"data: {"):
                piece = json.loads(line.removeprefix(b"data: "))["choices"][0]["text"]
                text += piece
                if len(decoder.push(piece)):
                    sounds.append(time.perf_counter() - start)
    decoder.flush()
    return Answer(text, len(heard), sounds[0], time.perf_counter() - start)


def measure(processor: lace_hf.LaceLMProcessor, pairs: list[Pair], model: Path) -> list[str]:
    rounds = []
    for _ in range(3):  # A new server has no prompt in its cache.
        with serving(model) as port:
            rounds.append([ask(processor, port, question) for question, _ in pairs])
    answers = rounds[0]
    said = [processor.tokenizer(answer.text, add_special_tokens=False)["input_ids"] for answer in answers]
    taught = [np.array(processor.encode_rows({"messages": pair})["labels"]) for pair in pairs]
    num_exact = sum(ids == labels[labels >= 0][:-1].tolist() for ids, labels in zip(said, taught, strict=True))
    first = median(mean(answer.first_sound for answer in own) for own in rounds)
    last = median(mean(answer.last_sound for answer in own) for own in rounds)
    counts = [sum(answer.prompt_ids for answer in answers), sum(map(len, said))]
    return [*map(str, counts), f"{num_exact} of {len(pairs)}", f"{first:.2f}", f"{last:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("call", help="a folder with one call of two channels, and the table of its turns")
    parser.add_argument("llama_cpp", type=Path, help="llama.cpp's source, for its converter")
    parser.add_argument("folder", type=Path, help="for the models, which are kept")
    arguments = parser.parse_args()
    mimi = lace_hf.load_codec("kyutai/mimi")
    pairs = pairs_of(arguments.call)
    recording = pairs[0][0]["content"][0]["audio"]["path"]
    rows = []
    for index, (name, options) in enumerate(OPTIONS.items()):
        processor = lace_hf.LaceLMProcessor.from_codec(mimi, NAME, chunk_seconds=0.08, **options)
        model = arguments.folder / f"{index}.gguf"
        if not model.exists():
            train(processor, pairs, model.with_suffix(""))
            converter = arguments.llama_cpp / "convert_hf_to_gguf.py"
            # conda-forge's build has no vector instructions for 16 bits, which are slower there than 32.
            outputs = ["--outtype", "f32", "--outfile", str(model)]
            subprocess.run([sys.executable, converter, model.with_suffix(""), *outputs], check=True)
        both = (
            lace_hf.LaceLMProcessor.from_codec(mimi, NAME, chunk_seconds=seconds, channels=2, **options)
            for seconds in (None, 0.08)
        )
        call_ids = [f"{each.vocabulary.is_audio(each(audio=recording).input_ids).sum():,}" for each in both]
        rows.append([name, *call_ids, *measure(processor, pairs, model)])
    headings = ["ids", "of the call", "streamed", "heard", "said", "answers by heart", "first sound (s)", "last (s)"]
    print(markdown_table(headings, rows))


if __name__ == "__main__":
    main()
