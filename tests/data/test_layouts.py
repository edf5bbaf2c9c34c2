"""Well-known corpora, as their archives unpack."""

import pytest

from lace_hf import load_speech
from lace_hf.evaluation.corpus import Corpus
from lace_hf.training.codec.crops import CropRecipe
from lace_hf.training.codec.splits import load_splits
from tests.helpers.corpora import labels, write_files

LIBRISPEECH = {
    "LibriSpeech/CHAPTERS.TXT": "; ID |READER|MINUTES",
    "LibriSpeech/dev-clean/84/121/84-121.trans.txt": "84-121-0000 GO DO YOU HEAR\n84-121-0001 BUT IN LESS\n",
    "LibriSpeech/dev-clean/84/121/84-121-0000.flac": None,
    "LibriSpeech/dev-clean/84/121/84-121-0001.flac": None,
}
VCTK = {
    "txt/p225/p225_001.txt": "Please call Stella.\n",
    "wav48_silence_trimmed/log.txt": "p225_001_mic1.flac",
    "wav48_silence_trimmed/p225/p225_001_mic1.flac": None,
    "wav48_silence_trimmed/p225/p225_001_mic2.flac": None,
    "wav48_silence_trimmed/p315/p315_001_mic1.flac": None,
}
HEADER = "client_id\tpath\tsentence_id\tsentence\tup_votes\n"
COMMON_VOICE = {
    "de/train.tsv": HEADER + 'ab\tcv_1.mp3\t0f\t"Komm, sagte er.\t2\ncd\tcv_2.mp3\t1f\tUnd ging."\t2\n',
    "de/dev.tsv": HEADER + "ef\tcv_3.mp3\t2f\tJa.\t2\n",
    "de/validated.tsv": HEADER + "ab\tcv_1.mp3\t0f\tKomm.\t2\nef\tcv_3.mp3\t2f\tJa.\t2\n",
    "de/clip_durations.tsv": "clip\tduration[ms]\ncv_1.mp3\t900\n",
    "de/reported.tsv": "sentence_id\tsentence\tlocale\treason\n",
} | {f"de/clips/cv_{number}.mp3": None for number in (1, 2, 3)}


def test_lj_speech_is_not_quoted_and_has_its_normalized_text(tmp_path):
    table = 'LJ001-0001|"In 1455, he|"In fourteen fifty-five, he\nLJ001-0002|left."|left."\nLJ001-0003|"""A"" b"|\n'
    table += "LJ001-0004|So.|So."
    write_files(tmp_path, {"metadata.csv": table} | {f"wavs/LJ001-000{n}.wav": None for n in (1, 2, 3, 4)})
    assert list(load_speech(tmp_path)["id"]) == [f"LJ001-000{n}" for n in (1, 2, 3, 4)]
    assert list(load_speech(tmp_path)["text_normalized"]) == ['"In fourteen fifty-five, he', 'left."', '"A" b', "So."]
    assert load_speech(tmp_path, columns={"text": "2"})[0]["text_normalized"] == '"In 1455, he'


def test_a_pipe_table_with_a_speaker_needs_its_columns_named(tmp_path):
    write_files(
        tmp_path, {"list.txt": "wavs/a.wav|Good morning.|7\n", "metadata.csv": "a|Hi, you.", "wavs/a.wav": None}
    )
    assert labels(load_speech(tmp_path)) == [("a", "wavs", "Hi, you.")]
    with pytest.raises(ValueError, match="3 columns between"):
        load_speech(tmp_path / "list.txt")
    speech = load_speech(tmp_path / "list.txt", columns={"text": "2", "speaker_id": "3"})
    assert labels(speech) == [("wavs/a", "7", "Good morning.")]


@pytest.mark.parametrize("level", ["", "LibriSpeech", "LibriSpeech/dev-clean", "LibriSpeech/dev-clean/84"])
def test_librispeech_from_any_of_its_folders(level, tmp_path):
    speech = load_speech(write_files(tmp_path, LIBRISPEECH) / level)
    assert labels(speech) == [("84-121-0000", "84", "GO DO YOU HEAR"), ("84-121-0001", "84", "BUT IN LESS")]


def test_the_default_is_the_training_subsets_that_are_there(tmp_path, capsys):
    write_files(tmp_path, LIBRISPEECH | {"LibriSpeech/test-clean/1/2/1-2-3.flac": None})
    with pytest.raises(FileNotFoundError, match=r"no split train. Choose with --split from dev-clean, test-clean"):
        load_speech(tmp_path)
    write_files(tmp_path, {"LibriSpeech/train-clean-100/4/5/4-5-6.flac": None})
    assert labels(load_speech(tmp_path)) == [("4-5-6", "4", "")]
    assert "split train-clean-100: 1 clip," in capsys.readouterr().err


def test_vctk_has_each_utterance_once(tmp_path):
    def files(**options):
        return [row["audio"]["path"][-18:-5] for row in load_speech(tmp_path, **options)]

    speech = load_speech(write_files(tmp_path, VCTK))
    assert labels(speech) == [("p225_001", "p225", "Please call Stella."), ("p315_001", "p315", "")]
    assert files() == ["p225_001_mic1", "p315_001_mic1"]
    assert files(columns={"audio": "mic2"}) == ["p225_001_mic2"]
    assert len(files(columns={"audio": None})) == 3


def test_the_older_vctk(tmp_path):
    write_files(
        tmp_path, {"VCTK-Corpus/txt/p225/p225_002.txt": "Ask her.", "VCTK-Corpus/wav48/p225/p225_002.wav": None}
    )
    assert labels(load_speech(tmp_path)) == [("p225_002", "p225", "Ask her.")]


def test_the_tables_of_common_voice_are_its_splits(tmp_path):
    german = write_files(tmp_path, COMMON_VOICE) / "de"
    assert labels(load_speech(german)) == [("clips/cv_1", "ab", '"Komm, sagte er.'), ("clips/cv_2", "cd", 'Und ging."')]
    for speech in (load_speech(german, "dev"), load_speech(german, "validation"), load_speech(german / "dev.tsv")):
        assert labels(speech) == [("clips/cv_3", "ef", "Ja.")]
    assert len(load_speech(german, "train+dev")) == 3
    with pytest.raises(FileNotFoundError, match="from dev, train, validated"):
        Corpus(german)
    assert labels(load_speech(tmp_path, "dev")) == [("de/clips/cv_3", "ef", "Ja.")]


def test_training_validates_on_dev_unless_its_split_may_have_those_clips(tmp_path):
    german = write_files(tmp_path, COMMON_VOICE) / "de"
    _, training, validation = load_splits(CropRecipe(str(german)))
    assert (len(training), labels(validation)) == (2, [("clips/cv_3", "ef", "Ja.")])
    _, training, validation = load_splits(CropRecipe(str(german), "validated"))
    assert sorted(row["id"] for row in [*training, *validation]) == ["clips/cv_1", "clips/cv_3"]


def test_a_sole_split_is_not_both_trained_and_validated_on(tmp_path):
    _, training, validation = load_splits(CropRecipe(str(write_files(tmp_path, LIBRISPEECH))))
    assert sorted(row["id"] for row in [*training, *validation]) == ["84-121-0000", "84-121-0001"]
