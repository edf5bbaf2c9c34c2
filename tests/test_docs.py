"""The manual's snippets run, and its links lead somewhere."""

import re
import shlex

import pytest

from lace_hf.cli.main import run

from .helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), *(ROOT / "hub_cards/cards").glob("*.md")]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_snippets(page, tts, wav, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tts.save_pretrained("runs/tts/model")
    exec("\n".join(blocks(page, "python")), {})
    assert capsys.readouterr().out


def test_the_codec_pages_commands(wav, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for line in "".join(blocks(ROOT / "docs/codec.md", "sh")).splitlines():
        run(shlex.split(line, comments=True)[1:])
    assert {"speech.lace", "decoded.wav", "segments.png"} <= {path.name for path in tmp_path.iterdir()}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_files_exist(page):
    text = page.read_text(encoding="utf-8")
    linked = [page.parent / target for target in re.findall(r"\]\((?!http)([^)#]+)", text)]
    named = [ROOT / name for name in re.findall(r"\b(?:training|hub_cards|tests)/[\w/.-]+\.(?:py|yaml|txt)", text)]
    assert [path for path in linked + named if not path.exists()] == []
