import runpy
import sys

import numpy as np
import pytest

from lace_hf.data.speech import load_speech
from training.synthesize import plan_clips, write_clips

LINES = [f"This is sentence number {n}, “quoted”." for n in range(12)] + [
    "a fragment",
    "",
    "THIS is sentence number 3 quoted",
]


def test_no_sentence_is_in_two_splits():
    clips = plan_clips(LINES, ["one", "two"], None, held_out=2)
    splits = {
        name: [clip for clip in clips if clip.file_name.startswith(name)] for name in ("train", "validation", "test")
    }
    assert [len(split) for split in splits.values()] == [9, 4, 4]
    assert len({clip.text_normalized.lower() for clip in clips}) == 13
    assert all(clip.text_normalized.endswith(".") for clip in splits["test"])
    assert plan_clips(LINES, ["one", "two"], 3, held_out=2) == clips[:11]
    with pytest.raises(ValueError, match="needs 200 lines"):
        plan_clips(LINES, ["one"], None, held_out=100)


def test_the_folder_loads_resumes_and_is_not_taken_over(tmp_path):
    clips = plan_clips(LINES, ["one"], None, held_out=2)
    said = []
    readers = {"one": lambda text: said.append(text) or (np.zeros(100), 22_050)}
    write_clips(clips, tmp_path, readers)
    (tmp_path / clips[5].file_name).unlink()
    write_clips(clips, tmp_path, readers)
    assert said == [clip.text_normalized for clip in [*clips, clips[5]]]
    assert list(load_speech(tmp_path, "test")["text_normalized"]) == said[:2]
    with pytest.raises(FileExistsError, match="other sentences"):
        write_clips(clips[1:], tmp_path, readers)


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_without_piper_the_script_says_how_to_get_it_and_writes_nothing(tmp_path, monkeypatch):
    (tmp_path / "lines.txt").write_text("\n".join(LINES), encoding="utf-8")
    monkeypatch.setitem(sys.modules, "piper", None)
    monkeypatch.setattr("sys.argv", ["synthesize", f"{tmp_path}/lines.txt", f"{tmp_path}/speech", "--held-out=2"])
    with pytest.raises(SystemExit, match=r"^synthesize: error: This script needs Piper: pip install piper-tts$"):
        runpy.run_module("training.synthesize", run_name="__main__")
    assert not (tmp_path / "speech").exists()


def test_long_clips_join_two_lines_and_lose_none():
    plain, joined = (plan_clips(LINES, ["one"], None, 2, long_every)[4:] for long_every in (0, 3))
    texts = [clip.text_normalized for clip in plain]
    assert [clip.text_normalized for clip in joined[:4]] == [*texts[:2], f"{texts[2]} {texts[3]}", texts[4]]
    assert " ".join(clip.text_normalized for clip in joined) == " ".join(texts)
