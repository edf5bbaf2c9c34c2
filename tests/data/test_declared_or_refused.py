"""What could change a clip's audio, text, speaker or split is either read, or an error that names the choice."""

import json

import datasets
import pytest

from lace_hf import load_speech
from tests.helpers.corpora import clock, heard, labels, parquet_bytes, tar_bytes, wav_bytes, write_files

WAV = wav_bytes(clock(1))


def shard(text, kind="parquet"):
    if kind == "tar":
        return tar_bytes({f"{text}.wav": WAV, f"{text}.txt": text.encode()})
    return parquet_bytes([{"audio": {"bytes": WAV, "path": f"{text}.wav"}, "text": text}])


def texts(*arguments, **options):
    return [row["text_normalized"] for row in load_speech(*arguments, **options)]


class TestSplits:
    def test_a_language_is_its_training_shards_and_not_a_small_subset(self, tmp_path):
        names = ["german/train", "german/9_hours", "german/1_hours", "german/test", "dutch/train"]
        write_files(tmp_path, {f"{name}-00000-of-00001.parquet": shard(name) for name in names})
        assert texts(tmp_path, "german") == ["german/train"]

    @pytest.mark.parametrize("pattern", ["speech-{}-000000.tar", "corpus_{}.parquet"])
    def test_test_shards_stay_out_of_train(self, pattern, tmp_path):
        kind = pattern.rpartition(".")[2]
        write_files(tmp_path, {pattern.format(split): shard(split, kind) for split in ("train", "test")})
        assert [texts(tmp_path, split) for split in (None, "train", "test")] == [["train"], ["train"], ["test"]]

    @pytest.mark.parametrize(("train", "test"), [("data/train", "data/test"), ("TRAIN", "TEST")])
    def test_so_do_test_folders(self, train, test, tmp_path):
        write_files(tmp_path, {f"{train}/x/a.wav": None, f"{test}/y/b.wav": None})
        assert [row["audio"]["path"][-5:] for split in (None, "test") for row in load_speech(tmp_path, split)] == [
            "a.wav",
            "b.wav",
        ]

    def test_a_column_of_splits_is_read(self, tmp_path):
        table = "file_name,text,split\na.wav,A,train\nb.wav,B,Test\nc.wav,C,dev"
        write_files(tmp_path, {"metadata.csv": table, "a.wav": None, "b.wav": None, "c.wav": None})
        assert [texts(tmp_path, split) for split in (None, "test", "validation+test")] == [["A"], ["B"], ["B", "C"]]
        assert texts(tmp_path, "all") == texts(tmp_path, columns={"split": None}) == ["A", "B", "C"]
        with pytest.raises(FileNotFoundError, match="no split other"):
            load_speech(tmp_path, "other")

    def test_a_folder_beside_the_splits_is_not_dropped(self, tmp_path):
        write_files(tmp_path, {"dev-clean/1/2/1-2-3.flac": None, "mine/a.wav": None})
        with pytest.raises(ValueError, match="lie in none of its splits"):
            load_speech(tmp_path)
        assert len(load_speech(tmp_path, "all")) == 2

    def test_a_sample_beside_the_shards_is_not_the_corpus(self, tmp_path, capsys):
        write_files(tmp_path, {"sample.wav": WAV, "data/train-00000-of-00001.parquet": shard("A")})
        assert texts(tmp_path) == ["A"]
        assert "Left out: 1 audio file beside the shards" in capsys.readouterr().err

    def test_nor_is_a_stray_table(self, tmp_path):
        write_files(tmp_path, {"a.wav": None, "b.wav": None, "errors.csv": "file,text\na.wav,clipped"})
        with pytest.raises(ValueError, match=r"errors\.csv lists clips.*--columns audio="):
            load_speech(tmp_path)


class TestTexts:
    @pytest.mark.parametrize("odd", ["No.|nora", "Hello there.|"])
    def test_a_speaker_never_becomes_the_text(self, odd, tmp_path):
        rows = [f"{n}.wav|This is sentence {n}.|nora" for n in range(5)] + [f"5.wav|{odd}"]
        write_files(tmp_path, {"metadata.csv": "\n".join(rows)} | {f"wavs/{n}.wav": None for n in range(6)})
        with pytest.raises(ValueError, match="--columns speaker_id=2,text=3"):
            load_speech(tmp_path)

    @pytest.mark.parametrize("suffix", ["txt", "lab", "LAB"])
    def test_a_file_beside_each_clip(self, suffix, tmp_path):
        write_files(tmp_path, {"ida/a.1.wav": None, f"ida/a.1.{suffix}": "\ufeffGood\r\nday.\r\n", "ida/b.wav": None})
        assert labels(load_speech(tmp_path)) == [("ida/a.1", "ida", "Good day."), ("ida/b", "ida", "")]
        assert texts(tmp_path / "ida/a.1.wav") == ["Good day."]

    def test_two_such_files_must_agree(self, tmp_path):
        write_files(tmp_path, {"a.wav": None, "a.txt": "One.", "a.lab": "ONE"})
        with pytest.raises(ValueError, match="--columns text=txt or text=lab"):
            load_speech(tmp_path)
        assert texts(tmp_path, columns={"text": "lab"}) == ["ONE"]

    def test_a_kind_of_transcript_that_is_not_read(self, tmp_path):
        write_files(tmp_path, {"a.wav": None, "a.TextGrid": "File type"})
        with pytest.raises(ValueError, match=r"a\.TextGrid may have.*--columns text="):
            load_speech(tmp_path)
        assert texts(tmp_path, columns={"text": ""}) == [""]

    @pytest.mark.parametrize(
        ("fields", "text"),
        [
            ({"text_filepath": "words.txt"}, "From a file."),
            ({"text": "1 pound", "normalized_text": "one pound"}, "one pound"),
            ({"text": float("nan")}, ""),
            ({"text": "WELL <COMMA> NO <PERIOD>"}, "WELL, NO."),
        ],
    )
    def test_those_of_manifests(self, fields, text, tmp_path):
        rows = [{"audio_filepath": "a.wav"} | fields]
        assert texts(write_files(tmp_path, {"manifest.json": rows, "a.wav": None, "words.txt": "From a file."})) == [
            text
        ]

    def test_a_column_that_resembles_the_text(self, tmp_path):
        write_files(tmp_path, {"metadata.csv": "file_name,raw_transcript\na.wav,Hi.", "a.wav": None})
        with pytest.raises(ValueError, match="--columns text=raw_transcript"):
            load_speech(tmp_path)

    def test_fields_that_lie_in_a_column_of_json(self):
        rows = [{"mp3": {"bytes": WAV, "path": None}, "json": {"id": "e1", "text": "Hi.", "speaker": "S1"}}]
        assert labels(load_speech(datasets.Dataset.from_list(rows))) == [("e1", "S1", "Hi.")]

    def test_a_dot_in_the_name_of_a_sample(self, tmp_path):
        files = {"lesson 3.1.json": json.dumps({"text": "Hi.", "speaker": "ida"}).encode(), "lesson 3.1.wav": WAV}
        assert labels(load_speech(write_files(tmp_path, {"0.tar": tar_bytes(files)}))) == [("lesson 3.1", "ida", "Hi.")]


class TestTimes:
    @pytest.mark.parametrize(
        ("start", "end", "cells"),
        [
            ("start_seconds", "end_seconds", "1,2.5"),
            ("start_ms", "end_ms", "1000,2500"),
            ("Start (s)", "End (s)", "1,2.5"),
            ("start", "stop_time", "1,2.5"),
        ],
    )
    def test_other_names_are_refused_with_the_flag_that_reads_them(self, start, end, cells, tmp_path):
        write_files(tmp_path, {"metadata.csv": f"file_name,{start},{end}\na.wav,{cells}", "a.wav": clock(3)})
        with pytest.raises(ValueError, match="To read that, give --columns") as refusal:
            load_speech(tmp_path)
        assert f"end={end}" in str(refusal.value)
        assert heard(load_speech(tmp_path, columns={"start": start, "end": end})) == [(1, 2.5, 0.5)]

    def test_a_time_code_with_frames(self, tmp_path):
        write_files(tmp_path, {"metadata.csv": "file_name,start\na.wav,00:00:01:12", "a.wav": None})
        with pytest.raises(ValueError, match="not a time in seconds"):
            load_speech(tmp_path)


class TestNames:
    def test_two_corpora_in_the_layout_of_lj_speech(self, tmp_path):
        for name in ("ida", "max"):
            write_files(tmp_path / name, {"metadata.csv": f"001|I am {name}.", "wavs/001.wav": None})
        assert labels(load_speech(tmp_path)) == [
            ("ida/001", "ida/wavs", "I am ida."),
            ("max/001", "max/wavs", "I am max."),
        ]

    def test_a_speaker_that_is_not_given_is_unknown(self, tmp_path):
        table = "file_name,speaker\na.wav,N/A\nb.wav,\nc.wav,ida"
        write_files(tmp_path, {"metadata.csv": table, "a.wav": None, "b.wav": None, "c.wav": None})
        assert list(load_speech(tmp_path)["speaker_id"]) == ["", "", "ida"]

    def test_ids_that_repeat_are_made_unique(self):
        rows = [{"audio": WAV, "id": name} for name in ("7", "7", "7#2", "8")]
        assert list(load_speech(datasets.Dataset.from_list(rows))["id"]) == ["7", "7#2", "7#2#2", "8"]

    def test_no_name_tells_of_a_local_folder(self, tmp_path):
        write_files(tmp_path, {"clients/acme/call.wav": None})
        write_files(tmp_path, {"lists/manifest.json": [{"audio_filepath": str(tmp_path / "clients/acme/call.wav")}]})
        assert labels(load_speech(tmp_path / "lists")) == [("call", "", "")]

    def test_results_can_be_joined(self):
        parts = [load_speech(datasets.Dataset.from_list([{"audio": wav_bytes(clock(n))}])) for n in (1, 2)]
        assert heard(datasets.concatenate_datasets(parts)) == [(0, 1, 0.5), (0, 2, 0.5)]


def test_labels_with_times_are_no_text(tmp_path):
    write_files(tmp_path, {"a.wav": None, "a.lab": "0 2000000 sil\n2000000 5000000 hh\n"})
    with pytest.raises(ValueError, match="labels with their times"):
        load_speech(tmp_path)
    assert texts(tmp_path, columns={"text": None}) == [""]


def test_the_account_names_columns_and_tables_that_may_have_been_meant(tmp_path, capsys):
    load_speech(write_files(tmp_path / "a", {"a.wav": None, "metadata.csv": "file_name,Who,Said\na.wav,ida,Hello"}))
    assert "Without a role, unless --columns gives one: Said, Who." in capsys.readouterr().err
    load_speech(write_files(tmp_path / "b", {"a.wav": None, "Book1.csv": "Clip,Said\nfirst,Hello"}))
    assert "Left out: 1 .csv" in capsys.readouterr().err


class TestKaldi:
    FILES = (
        ("wav.scp", "call wav/my call.wav\n"),
        ("segments", "ida-1 call 0.5 2.0\nmax-1 call 3.0 -1\n"),
        ("text", "ida-1 good morning\nmax-1\thow can i help\n"),
        ("utt2spk", "ida-1 ida\nmax-1 max\n"),
    )

    def test_its_folder(self, tmp_path):
        speech = load_speech(write_files(tmp_path, dict(self.FILES) | {"wav/my call.wav": clock(6)}))
        assert labels(speech) == [("ida-1", "ida", "good morning"), ("max-1", "max", "how can i help")]
        assert heard(speech) == [(0.5, 2, 0.5), (3, 6, 0.5)]
        with pytest.raises(FileNotFoundError, match="It has no splits"):
            load_speech(tmp_path, "train")

    def test_its_folders_are_splits_whose_paths_start_from_the_corpus(self, tmp_path):
        for split in ("train", "test"):
            write_files(tmp_path, {f"data/{split}/wav.scp": f"{split}-1 wav/{split}.wav", f"wav/{split}.wav": None})
        assert [list(load_speech(tmp_path, split)["id"]) for split in (None, "test")] == [["train-1"], ["test-1"]]

    def test_a_command_is_never_run(self, tmp_path):
        write_files(tmp_path, {"wav.scp": f"a touch {tmp_path}/ran |\n"})
        with pytest.raises(ValueError, match="nothing is run"):
            load_speech(tmp_path)
        assert not (tmp_path / "ran").exists()


class TestLhotse:
    SIZES = (("id", "r"), ("sampling_rate", 8000), ("num_samples", 8000), ("duration", 1))

    def recording(self, *names):
        sources = [{"type": "file", "channels": [n], "source": name} for n, name in enumerate(names)]
        return dict(self.SIZES, sources=sources)

    def test_no_channel_of_a_recording_is_lost(self, tmp_path):
        write_files(tmp_path, {"r.jsonl": [self.recording("a.wav", "b.wav")], "a.wav": None, "b.wav": None})
        with pytest.raises(ValueError, match=r"no one file of its recording has the channels \[0, 1\]"):
            load_speech(tmp_path / "r.jsonl")

    def test_a_supervision_that_starts_before_its_audio(self, tmp_path):
        part = {"id": "s", "recording_id": "r", "start": -1, "duration": 2, "channel": 0}
        cut = {"id": "c", "start": 0, "duration": 1, "channel": 0, "type": "Cut", "supervisions": [part]}
        write_files(tmp_path, {"cuts.jsonl": [cut | {"recording": self.recording("a.wav")}], "a.wav": None})
        with pytest.raises(ValueError, match="s starts before the recording"):
            load_speech(tmp_path)


def test_a_load_ends_with_its_account(tmp_path, capsys):
    table = "file_name,speaker,sentence,duration\na.wav,ida,Hi.,1800\nb.wav,,,3600"
    clips = dict.fromkeys(["train/a.wav", "train/b.wav", "test/c.wav", "cover.png"])
    load_speech(write_files(tmp_path, {"train/metadata.csv": table} | clips))
    assert capsys.readouterr().err.strip().splitlines() == [
        f"{tmp_path}, split train: 2 clips, 1 speaker, 1.50 hours, 1 without text, 1 of an unknown speaker.",
        "  Read: id from the file's path; speaker_id from speaker; text from sentence; duration from duration; "
        "audio from file_name.",
        "  Left out: 1 .png; the split test.",
    ]
