"""The real huggingface_hub client, in new processes, against a stand-in server."""

import json
import re

import pytest
from huggingface_hub import ModelCard

from lace_hf import LaceCodecModel, describe_file, load_codec
from lace_hf.cli.main import run
from tests.helpers import ROOT
from tests.helpers.commands import publish
from tests.helpers.published import espnet_state, pack_espnet, transformers_codec
from tests.helpers.stand_in_hub import serving
from tests.helpers.subprocesses import run_python
from tests.helpers.tiny_models import tiny_codec


@pytest.fixture
def hub():
    with serving() as server:
        yield server


@pytest.fixture
def online(hub, tmp_path):
    """Runs Python with the stand-in as its Hub."""
    return lambda *arguments, **more: run_python(*arguments, cwd=tmp_path, **hub.environment(tmp_path / "home") | more)


@pytest.fixture
def measured(tmp_path, openslr):
    """A converted model's folder, and results that were measured on it."""
    source = pack_espnet(tmp_path / "source", "dac", espnet_state("dac"))
    LaceCodecModel.from_backbone(source, base_model="espnet/libritts_dac_24k").save_pretrained(tmp_path / "model")
    (tmp_path / "model/training.json").write_text('{"steps": 1200, "dataset": "mythicinfinity/libritts"}')
    (tmp_path / "model/private-notes.txt").write_text("not for the Hub")
    run(f"evaluate {openslr} --model {tmp_path}/model --metrics stoi --json {tmp_path}/results.json".split())
    return tmp_path / "model", tmp_path / "results.json"


def snippet(card):
    return re.search(r"```python\n(.*?)```", card, re.DOTALL)[1]


def test_publish_then_load_by_id(hub, online, measured, tmp_path):
    model, results = measured
    arguments = [str(model), "someone/lace-dac", "--results", str(results)]
    publish([*arguments, "--dry-run", str(tmp_path / "dry")])
    assert not hub.repos
    assert "Published:" in online(ROOT / "hub_cards/publish.py", *arguments).stdout
    repo = hub.repos["someone/lace-dac"]
    files = repo.commits[repo.head]
    assert files == {".gitattributes": b""} | {path.name: path.read_bytes() for path in (tmp_path / "dry").iterdir()}
    assert "private-notes.txt" not in files
    assert not any(str(tmp_path).encode() in content for content in files.values())

    with_import = snippet(files["README.md"].decode()) + "print(codec.origin)"
    assert re.fullmatch(rf"\(1, 1, 24000\) \d+ bit/s\nsomeone/lace-dac@{repo.head}\n", online("-c", with_import).stdout)
    without = with_import.replace("import lace_hf", "").replace('lace-dac")', 'lace-dac", trust_remote_code=True)')
    assert "(1, 1, 24000)" in online("-c", without).stdout


def test_a_tts_model_publishes_and_its_snippet_runs(online, tts, tmp_path):
    tts.save_pretrained(tmp_path / "model")
    online(ROOT / "hub_cards/publish.py", "model", "someone/voice", "--license", "MIT")
    publish([str(tmp_path / "model"), "someone/voice", "--license", "mit", "--dry-run", str(tmp_path / "dry")])
    card = ModelCard.load(tmp_path / "dry/README.md")
    assert (card.data.pipeline_tag, card.data.license) == ("text-to-speech", "mit")
    by_name = "print(lace_hf.load_tts('someone/voice').generation_config.top_p)"
    assert re.fullmatch(r"\d+ samples at 24000 Hz\n0.8\n", online("-c", snippet(card.text) + by_name).stdout)


def test_publishing_is_careful_with_what_is_there(hub, online, tiny, tmp_path):
    tiny.save_pretrained(tmp_path / "model")
    hub.add("someone/taken", tmp_path / "model")
    first = hub.repos["someone/taken"].commit({"training.json": b"{}", "notes.txt": b"Mine."})
    script = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
from tests.helpers.commands import publish as main
for flags in ("someone/taken", "someone/taken --force --private", "someone/new --private", "someone/taken --force"):
    try:
        main(["model", *flags.split()])
    except ValueError as error:
        print(error)
"""
    lines = online("-c", script).stdout.splitlines()
    assert "pass --force" in lines[0]
    assert "is public" in lines[1]
    assert hub.repos["someone/new"].private
    assert list(hub.repos["someone/taken"].commits).index(first) == len(hub.repos["someone/taken"].commits) - 2
    files = hub.repos["someone/taken"].commits[hub.repos["someone/taken"].head]
    assert "notes.txt" in files
    assert "training.json" not in files


def test_push_to_hub_gives_a_complete_repository(hub, online, tiny, tmp_path):
    tiny.save_pretrained(tmp_path / "model")
    online("-c", "import lace_hf; lace_hf.load_codec('model').push_to_hub('someone/pushed')")
    repo = hub.repos["someone/pushed"]
    assert {"config.json", "model.safetensors", "preprocessor_config.json", "lace_auto.py"} <= set(
        repo.commits[repo.head]
    )


def test_decode_finds_the_very_model_from_the_header_and_runs_none_of_its_code(hub, online, tmp_path, wav):
    transformers_codec("descript/dac_24khz", tmp_path / "dac")
    pack_espnet(tmp_path / "espnet", "dac", espnet_state("dac"))
    tiny_codec().save_pretrained(tmp_path / "lace")
    (tmp_path / "lace/lace_auto.py").write_text("raise SystemExit('this must never run')")
    names = {"dac": "descript/dac_24khz", "espnet": "espnet/libritts_dac_24k", "lace": "someone/codec"}
    commits = {folder: hub.add(name, tmp_path / folder) for folder, name in names.items()}

    def lace(lines, **more):
        online("-c", f"from lace_hf.cli.main import run\nfor line in {lines!r}: run(line.split())", **more)

    lace([f"encode {wav} {folder}.lace --model {name}" for folder, name in names.items()])
    for folder, name in names.items():
        assert describe_file(tmp_path / f"{folder}.lace")["model"] == f"{name}@{commits[folder]}"
    lace([f"decode {folder}.lace cached-{folder}.wav" for folder in names], HF_HUB_OFFLINE="1")

    # Neither a newer commit nor a local folder of the same name may take the model's place.
    tiny_codec(seed=1).save_pretrained(tmp_path / "someone/codec")
    hub.add("someone/codec", tmp_path / "someone/codec")
    lace([f"decode {folder}.lace {folder}.wav" for folder in names])
    assert all(
        (tmp_path / f"{each}.wav").read_bytes() == (tmp_path / f"cached-{each}.wav").read_bytes() for each in names
    )
    assert "lace_auto.py" not in hub.downloads


def test_a_failed_upload_leaves_no_empty_repository(hub, online, tiny, tmp_path):
    tiny.save_pretrained(tmp_path / "model")
    hub.add("someone/taken", tmp_path / "model")
    hub.refused_cards, hub.refused_commits = ["odd/data"], ["someone/full", "someone/taken", "someone/pushed"]
    script = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
from tests.helpers.commands import publish as main
for flags in ("someone/odd --datasets odd/data", "someone/full", "someone/taken --force"):
    try:
        main(["model", *flags.split()])
    except OSError as error:
        print(error)
import lace_hf
try:
    lace_hf.load_codec("model").push_to_hub("someone/pushed")
except OSError as error:
    print(error)
"""
    card, *commits = online("-c", script).stdout.splitlines()
    assert "odd/data is not allowed" in card
    assert ["Storage limit reached" in line for line in commits] == [True, True, True]
    assert list(hub.repos) == ["someone/taken"]


class TestCard:
    def test_its_metadata(self, measured, tmp_path):
        model, results = measured
        publish([str(model), "someone/lace-dac", "--results", str(results), "--dry-run", str(tmp_path / "dry")])
        card, metrics = ModelCard.load(tmp_path / "dry/README.md"), json.loads(results.read_text())["metrics"]
        assert (card.data.license, card.data.base_model) == ("cc-by-4.0", "espnet/libritts_dac_24k")
        assert card.data.datasets == ["mythicinfinity/libritts"]
        listed = {entry.metric_type: entry for entry in card.data.eval_results}
        assert set(listed) == {"stoi", "bitrate", "frame_rate"}
        assert listed["stoi"].metric_value == round(metrics["stoi"]["value"], 3)
        assert listed["stoi"].dataset_split == "test.clean"
        assert all(words in card.text for words in ("1,200 steps", "Zen et al.", "## Limits"))

    def test_results_of_other_weights_are_refused(self, measured, tmp_path):
        model, results = measured
        other = load_codec(model)
        next(other.parameters()).data += 0.01
        other.save_pretrained(tmp_path / "other")
        with pytest.raises(ValueError, match="not measured on this checkpoint"):
            publish([str(tmp_path / "other"), "a/b", "--results", str(results), "--dry-run", str(tmp_path / "dry")])
        assert not (tmp_path / "dry").exists()

    def test_results_of_the_vbr_of_0_3_are_neither_published_nor_resumed(self, tiny, openslr, tmp_path):
        model, results = tmp_path / "model", tmp_path / "results.json"
        tiny.save_pretrained(model)
        evaluate = f"evaluate {openslr} --model {model} --metrics stoi --json {results} --vbr".split()
        run(evaluate)
        publish([str(model), "a/b", "--results", str(results), "--dry-run", str(tmp_path / "today")])
        content = json.loads(results.read_text())
        del content["setup"]["system"]["vbr_version"]
        results.write_text(json.dumps(content))
        with pytest.raises(ValueError, match="`vbr` of another release"):
            publish([str(model), "a/b", "--results", str(results), "--dry-run", str(tmp_path / "then")])
        with pytest.raises(SystemExit, match=r"differs in .*vbr_version"):
            run(evaluate)

    def test_it_claims_nothing_that_is_not_known(self, tiny, tmp_path):
        tiny.save_pretrained(tmp_path / "model")
        publish([str(tmp_path / "model"), "a/b", "--dry-run", str(tmp_path / "dry")])
        card = ModelCard.load(tmp_path / "dry/README.md")
        assert (card.data.license, card.data.eval_results, card.data.base_model) == ("unknown", None, None)
        assert "Nothing has been measured" in card.text

    def test_users_text_stays_text(self, measured, tmp_path):
        model, results = measured
        content = json.loads(results.read_text())
        content["setup"]["data"]["name"] = "a|b <img src=x>\n---\n{{ 7 * 7 }}"
        results.write_text(json.dumps(content))
        publish([str(model), "a/b", "--results", str(results), "--dry-run", str(tmp_path / "dry")])
        assert r"a\|b \<img src=x\> --- {{ 7 \* 7 }}" in ModelCard.load(tmp_path / "dry/README.md").text

    @pytest.mark.parametrize(
        ("flags", "fields", "message"),
        [
            (["--license", "apache2"], {}, "Unknown --license apache2. Did you mean apache-2.0"),
            ([], {"license": "CC BY 4.0"}, "Unknown --license CC BY 4.0"),
            (["--datasets", "my own clips"], {}, "my own clips"),
            ([], {"base_model": "/home/me/codec"}, "/home/me/codec"),
        ],
    )
    def test_a_dry_run_refuses_metadata_that_the_hub_would(self, flags, fields, message, tmp_path):
        tiny_codec(**fields).save_pretrained(tmp_path / "model")
        with pytest.raises(ValueError, match=message):
            publish([str(tmp_path / "model"), "a/b", *flags, "--dry-run", str(tmp_path / "dry")])
        assert not (tmp_path / "dry").exists()
