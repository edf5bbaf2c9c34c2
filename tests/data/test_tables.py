"""Tables and manifests: their columns, their spans, and what makes one ambiguous."""

import json

import pytest

from lace_hf import load_speech
from lace_hf.cli.main import parse
from tests.helpers.corpora import clock, heard, labels, parquet_bytes, write_files


@pytest.fixture
def table(tmp_path):
    """Loads a table that lies beside two recordings of `clock`."""
    write_files(tmp_path, {"a.wav": clock(10), "b.wav": clock(2)})
    return lambda content, name="metadata.csv", **columns: load_speech(
        write_files(tmp_path, {name: content}), columns=columns
    )


class TestColumns:
    @pytest.mark.parametrize(
        "header", ["path,speaker,sentence", "Audio File;Client ID;Transcript", "audio_file|speaker_name|text"]
    )
    def test_usual_names_are_found(self, table, header):
        delimiter = next(sign for sign in ",;|" if sign in header)
        assert labels(table(f"{header}\n{delimiter.join(['a.wav', '007', 'Hi.'])}")) == [("a", "007", "Hi.")]

    def test_others_are_named(self, table, tmp_path):
        content = "Title\nclip,who,words,text\na.wav,anna,Hi.,x"
        assert labels(table(content, audio="clip", speaker_id="Who", text="words")) == [("a", "anna", "Hi.")]
        assert labels(table(content, audio="clip", text=None)) == [("a", tmp_path.name, "")]
        with pytest.raises(ValueError, match=r"no column word. It has clip, who, words, text"):
            table(content, audio="clip", text="word")
        with pytest.raises(ValueError, match="Did you mean speaker_id"):
            table(content, speaker="who")

    @pytest.mark.parametrize(
        ("content", "message"),
        [
            ("file_name,sentence,transcript\na.wav,A,B", "sentence and transcript could each be the text"),
            ("file_name,text,text\na.wav,A,B", "Rename one"),
            ("file_name,start,offset\na.wav,1,2", "--columns start=NAME"),
            ('file_name\ttext\na.wav\t"We must go.\nb.wav\tNow."\n', "line 2: a quotation opens there"),
            ("file_name,text,speaker\na.wav,Yes, please\nb.wav,No", "row 2: the text seems to go on into 'please'"),
            ("file_name,text,speaker\nb.wav,No,\na.wav,1,000 men,", "row 3: more cells"),
            ("file_name,start,end\na.wav,2,1", "row 2: it ends at 1 s"),
            ("file_name,start\na.wav,-1", "start '-1' is not a time"),
            ("file_name,end\na.wav,soon", "end 'soon' is not a time"),
            ("file_name,channel\na.wav,left", "channel 'left' is not a number"),
        ],
    )
    def test_an_ambiguous_table_is_refused(self, table, content, message):
        with pytest.raises(ValueError, match=message):
            table(content)

    @pytest.mark.parametrize(
        ("content", "text"),
        [
            ('file_name,text,speaker\na.wav,"One,\ntwo",x', "One,\ntwo"),
            ('file_name,text,speaker\na.wav, "Yes, please", x', "Yes, please"),
            ("file_name,text,speaker\na.wav,Yes,x,\nb.wav,No,y,", "Yes"),
        ],
    )
    def test_what_only_resembles_one_is_read(self, table, content, text):
        assert labels(table(content))[0] == ("a", "x", text)


class TestSpans:
    @pytest.mark.parametrize(
        "content",
        [
            "file_name,start,end,channel\na.wav,1.5,3,1\na.wav,,2,\na.wav,9,,0",
            "file_name;offset;duration;channel\na.wav;1,5;1,5;1.0\na.wav;0;2;\na.wav;9;;0",
            "file_name,start_time,end_time,channel\na.wav,0:01.5,00:00:03,1\na.wav,0:00,0:02,\na.wav,0:09,,0",
        ],
    )
    def test_each_row_has_its_own_audio_and_id(self, table, content):
        speech = table(content)
        assert heard(speech) == [(1.5, 3, 1), (0, 2, 0.5), (9, 10, 0)]
        assert list(speech["id"]) == ["a_1.500-3.000_ch1", "a_0.000-2.000", "a_9.000_ch0"]

    def test_a_duration_alone_only_describes_the_clip(self, table):
        assert heard(table("file_name,duration\nb.wav,1.9")) == [(0, 2, 0.5)]
        assert heard(table("file_name,duration\nb.wav,1.9", duration="duration")) == [(0, 1.9, 0.5)]

    def test_the_times_of_clips_that_are_cut_already_must_be_ignored(self, table):
        with pytest.raises(ValueError, match=r"too short for the span from 1 s to 3 s.* --columns start=,end="):
            heard(table("file_name,start,end\nb.wav,1,3"))
        assert heard(table("file_name,start,end\nb.wav,1,3", start="", end="")) == [(0, 2, 0.5)]

    def test_a_few_spans_among_many_whole_clips(self, table):
        speech = table("file_name,start,end\n" + "b.wav,,\n" * 2500 + "a.wav,4,5")
        assert heard(speech.select([0, 2500])) == [(0, 2, 0.5), (4, 5, 0.5)]


class TestFindingTables:
    def test_tables_are_used_at_any_depth(self, tmp_path):
        files = {f"data/{name}/metadata.csv": f"file_name,text\na.wav,{name}" for name in ("test", "train")}
        write_files(tmp_path, files | dict.fromkeys(["data/test/a.wav", "data/train/a.wav", "more/b.wav"]))
        assert list(load_speech(tmp_path, "all")["text_normalized"]) == ["test", "train", ""]
        assert list(load_speech(tmp_path, "data/train+more")["id"]) == ["data/train/a", "more/b"]
        write_files(tmp_path, {"metadata.csv": "file_name\nmore/b.wav"})
        with pytest.raises(ValueError, match=r"metadata\.csv would hide .*data/test/metadata\.csv"):
            load_speech(tmp_path, "all")

    def test_a_table_of_another_name_is_used_only_as_the_source(self, tmp_path):
        write_files(tmp_path, {"x/a.wav": None, "x/b.wav": None, "x/texts.csv": "file,text\na.wav,Hi."})
        assert labels(load_speech(tmp_path / "x/texts.csv")) == [("a", "x", "Hi.")]
        for folder in (tmp_path, tmp_path / "x"):
            with pytest.raises(ValueError, match=r"texts\.csv lists clips, and would be ignored"):
                load_speech(folder)
        assert len(load_speech(tmp_path, columns={"audio": ""})) == 2

    def test_other_files_beside_the_clips_are_no_tables(self, tmp_path):
        notes = {"scores.csv": "file,pesq\na.wav,3", "config.json": "{"}
        assert len(load_speech(write_files(tmp_path, {"a.wav": None, "b.wav": None} | notes))) == 2
        with pytest.raises(ValueError, match="no table lists, so they have no column words"):
            load_speech(tmp_path, columns={"text": "words"})


class TestNemo:
    ROWS = (
        {"audio_filepath": "a.wav", "duration": 2, "text": "One.", "speaker": 3},
        {"audio_filepath": "a.wav", "offset": 2.5, "duration": 1.25, "text": "Two.", "speaker": "anna"},
    )

    @pytest.mark.parametrize("name", ["train_manifest.json", "manifest.jsonl.gz", "train.json", "metadata.parquet"])
    def test_a_manifest_as_a_file_or_in_its_folder(self, table, name, tmp_path):
        content = {
            "train.json": json.dumps(self.ROWS, indent=2),
            "metadata.parquet": parquet_bytes(
                [{"offset": 0.0} | row | {"speaker": str(row["speaker"])} for row in self.ROWS]
            ),
        }
        for speech in (table(content.get(name, list(self.ROWS)), name), load_speech(tmp_path / name)):
            assert heard(speech) == [(0, 2, 0.5), (2.5, 3.75, 0.5)]
            assert [each[1:] for each in labels(speech)] == [("3", "One."), ("anna", "Two.")]

    def test_manifests_are_splits_and_paths_may_be_from_the_working_folder(self, tmp_path, monkeypatch):
        files = {"lists/train_manifest.json": list(self.ROWS), "lists/dev_manifest.json": [self.ROWS[0]], "a.wav": None}
        monkeypatch.chdir(write_files(tmp_path, files))
        assert [len(load_speech("lists", split)) for split in (None, "validation")] == [2, 1]
        with pytest.raises(FileNotFoundError, match="has no splits"):
            load_speech("lists/dev_manifest.json", "dev")

    def test_a_bad_line_is_named(self, table):
        with pytest.raises(ValueError, match=r"manifest\.json, line 3, as a JSON object"):
            table(f'{json.dumps(self.ROWS[0])}\n\n{{"audio_filepath": \n', "manifest.json")


class TestLhotse:
    """The entries are as Lhotse 1.33 writes them."""

    RECORDING = {"id": "r", "sources": [{"type": "file", "channels": [0, 1], "source": "a.wav"}]} | {
        "sampling_rate": 8000,
        "num_samples": 80_000,
        "duration": 10.0,
        "channel_ids": [0, 1],
    }
    FIRST = {"id": "s1", "recording_id": "r", "start": 1.0, "duration": 2.0, "channel": 1} | {
        "text": "1",
        "speaker": "x",
    }
    SECOND = FIRST | {"id": "s2", "start": 4.0, "channel": [0, 1], "text": "2", "custom": {"normalized_text": "two"}}

    def cut(self, start, *supervisions, **fields):
        parts = [each | {"start": each["start"] - start} for each in supervisions]
        cut = {"id": "c", "start": start, "duration": 4.0, "channel": [0, 1], "supervisions": parts}
        return cut | {"recording": self.RECORDING, "type": "MultiCut"} | fields

    @pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz"])
    def test_recordings_and_supervisions(self, table, suffix, tmp_path):
        names = [f"talks_{kind}_train.{suffix}" for kind in ("recordings", "supervisions")]
        with pytest.raises(FileNotFoundError, match="recordings must lie beside it"):
            table([self.FIRST, self.SECOND], names[1])
        in_folder = table([self.RECORDING], names[0])
        for speech in (in_folder, load_speech(tmp_path, "train"), *(load_speech(tmp_path / name) for name in names)):
            assert labels(speech) == [("s1", "x", "1"), ("s2", "x", "2")]
            assert heard(speech) == [(1, 3, 1), (4, 6, 0.5)]
        assert load_speech(tmp_path, columns={"text": "normalized_text"})[1]["text_normalized"] == "two"

    def test_each_supervision_of_the_cuts_is_one_whole_clip(self, table):
        cuts = [
            self.cut(0.5, self.FIRST, self.SECOND),
            self.cut(4.5, self.SECOND),
            self.cut(6, channel=0, type="MonoCut"),
        ]
        speech = table(cuts, "cuts.jsonl.gz")
        assert (list(speech["id"]), heard(speech)) == (["s1", "s2", "c"], [(1, 3, 1), (4, 6, 0.5), (6, 10, 0)])

    def test_a_file_for_each_channel(self, table):
        sources = [{"type": "file", "channels": [n], "source": name} for n, name in enumerate(["b.wav", "a.wav"])]
        recording = self.RECORDING | {"sources": sources}
        assert heard(table([self.cut(0, self.FIRST, recording=recording)], "cuts.jsonl")) == [(1, 3, 0.5)]

    @pytest.mark.parametrize(
        ("recording", "message"),
        [
            (None, "mixed or padded"),
            (RECORDING | {"transforms": [{"name": "Speed", "kwargs": {"factor": 1.1}}]}, "changed by Lhotse's Speed"),
            (RECORDING | {"sources": [{"type": "command", "channels": [1], "source": "cat a.wav"}]}, "from a command"),
        ],
    )
    def test_audio_that_lhotse_would_compute_is_refused(self, table, recording, message):
        with pytest.raises(ValueError, match=f"row 1: .*{message}"):
            table([self.cut(0, self.FIRST, recording=recording)], "cuts.jsonl")


@pytest.mark.parametrize("times", ["t0,t1", "start,until"])
def test_texts_that_would_share_their_audio_are_refused(table, times):
    content = f"file_name,{times},text\na.wav,0,1,Hi\nb.wav,0,1,and\na.wav,1,2,there"
    with pytest.raises(ValueError, match=r"a\.wav has several texts"):
        table(content)
    assert len(table(content, end=None)) == 3


def test_each_channel_may_have_its_text_and_subtitles_their_times(table):
    assert len(table("file_name,channel,text\na.wav,0,Hi\na.wav,1,Hello")) == 2
    (row,) = table("file_name;start;end\na.wav;00:00:00,500;00:00:02,250")
    assert (row["audio"]["start"], row["audio"]["end"]) == (0.5, 2.25)


def test_a_repeated_flag_adds_its_columns():
    flags = ["--columns", "start=a,text=b", "--columns", "end=c"]
    assert parse(["tokenize", "data", "folder", *flags]).columns == {"start": "a", "text": "b", "end": "c"}
