"""Speech and models from a stand-in Hub: the disk that they take, and the commit that a run keeps to."""

import json
import shutil

import pytest

from tests.helpers import ROOT
from tests.helpers.corpora import clock, parquet_bytes, tar_bytes, wav_bytes, write_files
from tests.helpers.launching import small_codec_run
from tests.helpers.stand_in_hub import serving
from tests.helpers.subprocesses import run_python
from tests.helpers.tiny_models import tiny_codec

NAME = "mythicinfinity/libritts"


@pytest.fixture
def hub(parquet):
    with serving() as server:
        server.add(NAME, parquet)
        server.repos[NAME].commit({".gitattributes": b"*.parquet filter=lfs"})
        yield server


@pytest.fixture
def online(hub, tmp_path):
    """Runs a script with the stand-in as its Hub, and returns the lines that it printed."""
    environment = hub.environment(tmp_path / "home") | {"HF_DATASETS_CACHE": str(tmp_path / "arrow")}
    environment |= {"PYTHONPATH": str(ROOT)}
    return lambda script, **more: run_python("-c", script, cwd=tmp_path, **environment | more).stdout.splitlines()


def test_only_the_split_is_fetched_and_only_if_it_fits(hub, online, parquet, tmp_path):
    script = f"""
import shutil
from unittest.mock import Mock, patch
from lace_hf.data.speech import load_speech

def speakers(split, free, source="{NAME}", streaming=False):
    with patch("shutil.disk_usage", return_value=Mock(free=free)):
        try:
            print(*(row["speaker_id"] for row in load_speech(source, split, streaming=streaming)))
        except OSError as error:
            print(error)
"""
    size = next(parquet.glob("data/test.clean/*")).stat().st_size
    pinned = f"{NAME}@{hub.repos[NAME].head}"
    calls = f"speakers('train', {2 * size}); speakers('test', {size}); speakers('test', 0)\n"
    refusal, *lines = online(script + calls + f"speakers('test', 0, '{pinned}', True)")
    assert refusal.startswith(f"{NAME} needs {3 * size / 1e9:.2g}"[:-1])
    assert "set HF_HOME" in refusal
    assert lines == ["14 14 14 14"] * 3
    # The refused split is only read in part, for its columns.
    assert {path.split("/")[1] for path in hub.downloads if path.endswith(".parquet")} == {"test.clean"}
    assert not list(tmp_path.rglob("*.arrow"))
    offline = f"from lace_hf.data.repositories import Repository as R; print(R('{NAME}').pinned); speakers('test', 0)"
    assert online(script + offline, HF_HUB_OFFLINE="1") == [pinned, "14 14 14 14"]


def test_a_resumed_run_keeps_to_the_commits_that_it_began_with(hub, online, parquet, tmp_path):
    for seed in (0, 1):
        tiny_codec("mimi", seed).save_pretrained(tmp_path / f"codec-{seed}")
    first = {NAME: f"{NAME}@{hub.repos[NAME].head}", "a/b": f"a/b@{hub.add('a/b', tmp_path / 'codec-0')}"}

    def train(steps):
        arguments = ["lace-mimi.yaml", *small_codec_run(NAME, "run"), "model=a/b", "log_with=null", f"steps={steps}"]
        online(f"from tests.helpers.launching import train_here; train_here(*{arguments!r})")
        return json.loads((tmp_path / "run/model/training.json").read_text())

    assert train(1)["revisions"] == first
    (tmp_path / "more/data/train.clean.100").mkdir(parents=True)
    shutil.copy(next(parquet.glob("data/test.clean/*")), tmp_path / "more/data/train.clean.100/new.parquet")
    hub.add(NAME, tmp_path / "more")
    hub.add("a/b", tmp_path / "codec-1")
    hub.downloads.clear()
    assert train(2) == {"steps": 2, "dataset": NAME, "revisions": first, "processes": 1}
    assert hub.downloads == []
    assert not list(tmp_path.rglob("*.arrow"))


def test_other_data_sets_on_the_hub(hub, online, tmp_path):
    wav = wav_bytes(clock(1))
    card = "---\nconfigs:\n- {config_name: de, data_files: german/*}\n- {config_name: en, data_files: english/*}\n---"
    clips = [wav_bytes(clock(seconds)) for seconds in (1, 2, 3)]
    shards = {name: parquet_bytes([{"wav": one, "sentence": name} for one in clips]) for name in ("german", "english")}
    repos = {
        "a/languages": {"README.md": card} | {f"{name}/0.parquet": shard for name, shard in shards.items()},
        "a/shards": {"0.tar": tar_bytes({"a.wav": wav, "a.txt": b"tar"})},
        "a/files": {"test/metadata.csv": "file_name,text\na.wav,file", "test/a.wav": wav, "train/b.wav": wav},
        "a/prying": {"metadata.csv": f"file_name\n{tmp_path}/repos/a/files/test/a.wav", "a.wav": wav},
        "a/paths": {
            "0.parquet": parquet_bytes([{"audio": {"bytes": None, "path": f"{tmp_path}/repos/a/prying/a.wav"}}])
        },
    }
    for name, files in repos.items():
        hub.add(name, write_files(tmp_path / "repos" / name, files))
    script = """
from lace_hf import load_speech
from lace_hf.training.codec.splits import CropRecipe, load_splits
from tests.helpers.corpora import heard
for name, split, streaming in [
    ("languages", "de", True), ("languages", "de", False), ("shards", None, True), ("shards", None, False),
    ("files", "test", False), ("prying", None, False), ("paths", None, False), ("paths", None, True),
]:
    try:
        speech = load_speech(f"a/{name}", split, streaming=streaming)
        print(next(iter(speech))["text_normalized"], heard(speech)[0][1])
    except ValueError as error:
        print(str(error).endswith("is outside the data set."))
_, *splits = load_splits(CropRecipe("a/languages", "de", streaming=True, validation_clips=1))
print(*(len(list(rows)) for rows in splits))
"""
    assert online(script) == ["german 1.0"] * 2 + ["tar 1.0"] * 2 + ["file 1.0"] + ["True"] * 3 + ["2 1"]
    assert not {"english/0.parquet", "train/b.wav"} & set(hub.downloads)
