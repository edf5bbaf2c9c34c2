"""Small corpora with the layouts of the real ones."""

import gzip
import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile

from lace_hf.audio.reader import read_mono
from lace_hf.cli.main import run
from tests.helpers.signals import speech
from tests.helpers.tiny_models import tiny_codec

SUBSETS = ["train-clean-100", "train-clean-360", "train-other-500", "dev-clean", "test-clean"]
TEXTS = ["The first line.", "Another one, here.", "And a third?", "Last of all!"]


def utterances(subset):
    """`(id, speaker, samples)` of four clips."""
    speaker = str(10 + SUBSETS.index(subset))
    return [(f"{speaker}_7_000001_00000{n}", speaker, speech(20_000, 9000 * (int(speaker) + 3 * n))) for n in range(4)]


def write_openslr(folder):
    for subset in SUBSETS:
        for name, speaker, samples in utterances(subset):
            chapter = folder / "LibriTTS" / subset / speaker / "7"
            chapter.mkdir(parents=True, exist_ok=True)
            soundfile.write(chapter / f"{name}.wav", samples, 24_000)
            (chapter / f"{name}.normalized.txt").write_text(f"“Text” of {name}.", encoding="utf-8")
    return folder


def write_parquet(folder):
    """LibriTTS as on the Hub. Each split is one file of two row groups."""
    text = {"dtype": "string", "_type": "Value"}
    strings = ["text_normalized", "text_original", "speaker_id", "path", "chapter_id", "id"]
    features = {"audio": {"sampling_rate": 24_000, "_type": "Audio"}} | dict.fromkeys(strings, text)
    for subset in SUBSETS:
        rows, split = [], subset.replace("-", ".")
        for name, speaker, samples in utterances(subset):
            soundfile.write(content := io.BytesIO(), samples, 24_000, format="WAV")
            values = [f"“Text” of {name}.", "", speaker, f"/elsewhere/{name}.wav", "7", name]
            rows.append(
                {"audio": {"bytes": content.getvalue(), "path": f"{name}.wav"}}
                | dict(zip(strings, values, strict=True))
            )
        table = pa.Table.from_pylist(rows).replace_schema_metadata(
            {"huggingface": json.dumps({"info": {"features": features}})}
        )
        (folder / "data" / split).mkdir(parents=True)
        pq.write_table(table, folder / "data" / split / f"{split}-00000-of-00001.parquet", row_group_size=2)
    return folder


def write_tokenized(folder):
    """Pieces of the demo clip under made-up texts, a tiny codec, and their tokens."""
    (folder / "audio").mkdir()
    lines = ["file_name,speaker_id,text_normalized"]
    for index, text in enumerate([*TEXTS, ""]):
        soundfile.write(folder / f"audio/{index}.wav", speech(7000 + 1000 * index, 20_000 * index + 6000), 24_000)
        lines.append(f'{index}.wav,{index // 2},"{text}"')
    (folder / "audio/metadata.csv").write_text("\n".join(lines))
    tiny_codec().save_pretrained(folder / "codec")
    tokenize(folder, folder / "tokens")
    return folder


def tokenize(corpus, output, flags=""):
    run(f"tokenize {corpus}/audio {output} --model {corpus}/codec {flags}".split())
    return output


def write_files(folder, files):
    """Text, bytes, a list of JSON lines or an array of audio at 8 kHz under each path. None makes an empty file."""
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, np.ndarray):
            content = wav_bytes(content)
        elif isinstance(content, list):
            content = "".join(json.dumps(line) + "\n" for line in content)
        content = content.encode() if isinstance(content, str) else content or b""
        path.write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return folder


def wav_bytes(samples):
    soundfile.write(content := io.BytesIO(), samples, 8000, "FLOAT", format="WAV")
    return content.getvalue()


def parquet_bytes(rows, **options):
    pq.write_table(pa.Table.from_pylist(rows), content := io.BytesIO(), **options)
    return content.getvalue()


def tar_bytes(files):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        for name, data in files.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


def labels(speech):
    return [(row["id"], row["speaker_id"], row["text_normalized"]) for row in speech]


def clock(seconds):
    """`(samples, 2)` at 8 kHz. The left channel is the time in hundreds of seconds, and the right one is 0.5 more."""
    return (np.arange(seconds * 8000)[:, None] / 800_000 + [0, 0.5]).astype(np.float32)


def heard(speech):
    """For each row that is a part of `clock`: its start, its end, and 0 for left, 1 for right or 0.5 for both."""
    parts = [read_mono(row["audio"], 8000).astype(float) * 100 for row in speech]
    return [(start := round(each[0] % 25, 3), round(start + len(each) / 8000, 3), each[0] // 25 / 2) for each in parts]
