import json
import shutil

import datasets
import numpy as np
import pytest
import soundfile
import torch

import lace_hf
from lace_hf import token_sets
from lace_hf.cli.main import run
from lace_hf.data.audio import read_mono
from lace_hf.token_sets import read_tokens
from training.optimizers import learning_rate
from training.recipe import read_recipe
from training.tts_task import TTSRecipe, TTSTask

from .helpers import ROOT, speech, tiny_codec
from .launching import curve, launch, tracked

CONFIGS = ROOT / "training/configs"
TEXTS = ["The first line.", "Another one, here.", "And a third?", "Last of all!"]
SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 128, "dropout": 0}
TINY = [f"config={json.dumps(SIZES)}", "data.workers=0"]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Pieces of the demo clip under made-up texts, a tiny codec, and their tokens."""
    folder = tmp_path_factory.mktemp("tts")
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


def settings(corpus, tmp_path, *more):
    return [f"data.tokens={corpus}/tokens", f"codec={corpus}/codec", f"output_dir={tmp_path}/run", *TINY, *more]


def test_tokenize_stores_the_tokens_and_how_they_were_made(corpus):
    (rows, record), codec = read_tokens(corpus / "tokens"), lace_hf.load_codec(corpus / "codec")
    options = record["options"]
    assert (options["compression_rate"], options["anchor_layer"], record["aligned"]) == (0.7, 2, True)
    assert record["fingerprint"] == codec.fingerprint()
    assert str(corpus) not in json.dumps(record)
    clip = torch.from_numpy(read_mono(corpus / "audio/1.wav", 24_000))
    tokens = lace_hf.union_align(codec.encode(clip[None, None], **options))
    assert (rows[1]["audio_codes"], rows[1]["durations"]) == (
        tokens.audio_codes[0].tolist(),
        tokens.durations[0].tolist(),
    )
    assert (rows[1]["text"], rows[1]["speaker_id"], rows[1]["num_samples"]) == (TEXTS[1], "0", 8000)
    assert datasets.load_dataset(str(corpus / "tokens"), split="train").to_list() == rows.to_list()


def test_tokenize_resumes_and_keeps_other_tokens_safe(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(token_sets, "_CLIPS_PER_FILE", 2)
    first, second, _ = sorted((tokenize(corpus, tmp_path / "tokens") / "data").iterdir())
    second.unlink()
    with pytest.raises(ValueError, match="lacks 1 of its 3 files"):
        read_tokens(tmp_path / "tokens")
    written = first.stat().st_mtime_ns
    assert (
        read_tokens(tokenize(corpus, tmp_path / "tokens"))[0].to_list() == read_tokens(corpus / "tokens")[0].to_list()
    )
    assert first.stat().st_mtime_ns == written
    with pytest.raises(SystemExit, match="differ in options"):
        tokenize(corpus, tmp_path / "tokens", "--compression-rate 0.5")
    with pytest.raises(SystemExit, match="holds no tokens"):
        tokenize(corpus, tmp_path)


def test_tokenize_lists_unreadable_clips_and_notices_changed_data(corpus, tmp_path, capsys):
    shutil.copytree(corpus, tmp_path, dirs_exist_ok=True)
    (tmp_path / "audio/1.wav").write_text("not audio")
    for _ in range(2):
        assert list(read_tokens(tokenize(tmp_path, tmp_path / "new"))[0]["id"]) == ["0", "2", "3", "4"]
        warnings = capsys.readouterr().err
        assert "clip 1 is left out" in warnings
        assert "1 clips have no text" in warnings
    table = tmp_path / "audio/metadata.csv"
    table.write_text(table.read_text().replace("first", "corrected"))
    with pytest.raises(SystemExit, match="differ in data"):
        tokenize(tmp_path, tmp_path / "new")


@pytest.mark.launch
def test_a_tiny_model_learns_to_give_back_its_sentences_from_the_text_alone(corpus, tmp_path):
    arguments = settings(corpus, tmp_path, "steps=300", "data.reference_dropout=1", "data.validation_clips=2")
    arguments += ["optimizer.learning_rate=4e-3", "optimizer.warmup_steps=10", "optimizer.cooldown=0.3"]
    arguments += [f"data.validation_tokens={corpus}/tokens", "validate_every=100"]
    printed = launch("training/train_tts.py", CONFIGS / "tts.yaml", *arguments)
    assert "1 have no text" in printed
    assert not any(str(corpus) in path.read_text() for path in (tmp_path / "run/model").glob("*.json"))
    assert curve(tmp_path / "run", "validation/loss")[-1] < 0.1
    assert "spoken" in tracked(tmp_path / "run").Tags()["audio"]
    model, rows = lace_hf.load_tts(tmp_path / "run/model"), read_tokens(corpus / "tokens")[0]
    # A random codec repeats codes beyond `max_duration`, so its true tokens need the guard off.
    output = model.generate(**model.config.processor()(TEXTS), do_sample=False, limit_holds=False)
    assert output.stop_reasons == ["end"] * 4
    for index, row in enumerate(rows.select(range(4))):
        assert output.audio_codes[index, :, : row["num_segments"]].tolist() == row["audio_codes"]
        assert output.durations[index, :, : row["num_segments"]].tolist() == row["durations"]


def test_batches_go_by_length_and_take_a_reference_from_another_utterance_of_the_speaker(corpus, tmp_path):
    recipe = settings(corpus, tmp_path, "data.batch_positions=560", "data.reference_dropout=0")
    utterances = TTSTask(read_recipe(TTSRecipe, CONFIGS / "tts.yaml", recipe)).utterances
    utterances.reference_frames = 10
    rows = [np.array(row["audio_codes"]) for row in read_tokens(corpus / "tokens")[0]]
    assert sorted(map(sorted, utterances.groups)) in ([[0, 1], [2, 3]], [[0, 2], [1, 3]])

    def places(codes, durations):
        codes = codes[:, durations[0] > 0].numpy()
        width = codes.shape[1]
        return [
            (n, at)
            for n, row in enumerate(rows)
            for at in range(row.shape[1])
            if np.array_equal(row[:, at : at + width], codes)
        ]

    starts, seen = set(), []
    for batch in map(utterances.__getitem__, range(12)):
        for item in range(2):
            ((own, _),) = places(batch["audio_codes"][item], batch["durations"][item])
            (other, start), *_ = places(batch["reference_codes"][item], batch["reference_durations"][item])
            assert other == own ^ 1
            assert 6 < batch["reference_durations"][item, 0].sum() <= 10
            starts.add(start)
            seen.append(own)
    assert len(starts) > 3
    assert all(sorted(seen[epoch : epoch + 4]) == [0, 1, 2, 3] for epoch in range(0, 24, 4))
    resumed = next(utterances.batches(first=2, rank=1, world_size=2))
    torch.testing.assert_close(resumed, utterances[5])


def test_training_checks_the_record(corpus, tmp_path):
    tiny_codec(seed=1).save_pretrained(tmp_path / "other")
    shutil.copytree(corpus / "audio", tmp_path / "audio")
    unaligned = tokenize(corpus, tmp_path / "unaligned", "--no-align")
    for change, message in [
        (f"codec={tmp_path}/other", "another codec"),
        ("codec=null", "local codec"),
        (f"data.tokens={unaligned}", "not aligned"),
        (f"data.validation_tokens={unaligned}", "other options"),
        ("token_options.compression_rate=0.5", "needs tokens with compression_rate=0.5"),
        (f"data.tokens={tmp_path}/audio", "not a token set"),
        ("data.max_seconds=0.1", "No clip is left"),
    ]:
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            TTSTask(read_recipe(TTSRecipe, CONFIGS / "tts.yaml", settings(corpus, tmp_path, change)))


def test_the_six_rows_of_table_2_carry_the_papers_settings_and_their_own_command_makes_their_tokens(corpus, tmp_path):
    tiny_codec(num_codebooks=32).save_pretrained(tmp_path / "codec")
    rows = set()
    for path in CONFIGS.glob("tts-*.yaml"):
        flags = path.read_text().split("--model CODEC")[1].splitlines()[0]
        tokens = tokenize(corpus, tmp_path / path.stem, f"--model {tmp_path}/codec {flags}")
        recipe = read_recipe(TTSRecipe, path, [*TINY, f"data.tokens={tokens}", f"codec={tmp_path}/codec"])
        assert [learning_rate(recipe.optimizer, n, recipe.steps) for n in (1999, 3999, 39_999)] == [5e-5, 1e-4, 1e-4]
        assert recipe.steps == 40_000
        model = TTSTask(recipe).model
        assert {
            name: getattr(model.generation_config, name) for name in lace_hf.PAPER_SAMPLING
        } == lace_hf.PAPER_SAMPLING
        options = model.config.codec_config.options()
        rows.add(
            (
                options.compression_rate,
                options.anchor_layer if options.compression_rate < 1 else "all",
                options.layerwise,
            )
        )
    assert rows == {
        (1, "all", True),
        (0.5, "all", False),
        (0.7, "all", False),
        (0.5, 2, True),
        (0.5, 3, True),
        (0.7, 2, True),
    }
