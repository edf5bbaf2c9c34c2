import json
import shutil

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lace_hf
from lace_hf.audio.reader import read_mono
from lace_hf.cli.main import run
from lace_hf.codec.fingerprint import weights_digest
from lace_hf.data.token_sets import read_tokens
from lace_hf.training.recipe import read_recipe
from lace_hf.training.trainer import learning_rate
from lace_hf.training.tts.hmm import HMM, CodeCounts, LatentMeans, Utterance
from lace_hf.training.tts.recipe import TTSRecipe
from lace_hf.training.tts.task import TTSTask
from tests.helpers.corpora import TEXTS, tokenize
from tests.helpers.launching import CONFIGS, curve, tracked, train_here
from tests.helpers.tiny_models import tiny_codec
from training.halve import convert_to_float16

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 128, "dropout": 0}
TINY = [f"config={json.dumps(SIZES)}", "data.workers=0"]


def settings(corpus, tmp_path, *more):
    return [f"data.tokens={corpus}/tokens", f"codec={corpus}/codec", f"output_dir={tmp_path}/run", *TINY, *more]


def test_a_tiny_model_learns_to_give_back_its_sentences_from_the_text_alone(corpus, tmp_path, capsys):
    arguments = settings(corpus, tmp_path, "steps=300", "data.reference_dropout=1", "data.validation_clips=2")
    arguments += ["optimizer.learning_rate=4e-3", "optimizer.warmup_steps=10", "optimizer.cooldown=0.3"]
    arguments += [f"data.validation_tokens={corpus}/tokens", "validate_every=100"]
    train_here("tts.yaml", *arguments)
    assert "1 have no text" in capsys.readouterr().out
    assert not any(str(corpus) in path.read_text() for path in (tmp_path / "run/model").glob("*.json"))
    assert curve(tmp_path / "run", "validation/loss")[-1] < 0.1
    assert "spoken" in tracked(tmp_path / "run").Tags()["audio"]
    model = lace_hf.load_tts(tmp_path / "run/model")
    rows = read_tokens(corpus / "tokens")[0]
    output = model.generate(**model.config.processor()(TEXTS), do_sample=False)
    assert output.stop_reasons == ["end"] * 4
    for index, row in enumerate(rows.select(range(4))):
        assert output.audio_codes[index, :, : row["num_segments"]].tolist() == row["audio_codes"]
        assert output.durations[index, :, : row["num_segments"]].tolist() == row["durations"]


@hypothesis.settings(max_examples=15)
@given(
    st.sampled_from([{}, {"bandwidth": 1.1, "rate_control": "search", "full_rate_layers": 1, "beam_size": 2}]),
    st.sampled_from(["", "--compression-rate 0.5", "--threshold 0.1", "--bitrate 0.8", "--num-quantizers 3"]),
    st.sampled_from(["", "--segmenter cosine", "--no-layerwise", "--max-duration 6", "--flat --align"]),
)
def test_any_aligned_token_set_trains_a_model_that_keeps_its_options(corpus, tmp_path_factory, fields, control, more):
    folder = tmp_path_factory.mktemp("options")
    tiny_codec("mimi", **fields).save_pretrained(folder / "codec")
    run(f"tokenize {corpus}/audio {folder}/tokens --model {folder}/codec {control} {more}".split())
    train_here("tts.yaml", *settings(folder, folder, "steps=1", "data.validation_clips=1", "log_with=null"))
    (row, *_), record = read_tokens(folder / "tokens")
    codec = lace_hf.load_tts(folder / "run/model").codec
    audio = read_mono(corpus / "audio/0.wav", 24_000)
    for options in ({}, record["options"]):
        tokens = lace_hf.union_align(codec.encode(torch.from_numpy(audio)[None, None], **options))
        assert tokens.audio_codes[0].tolist() == row["audio_codes"]


def test_batches_go_by_length_and_take_a_reference_from_another_utterance_of_the_speaker(corpus, tmp_path):
    recipe = settings(corpus, tmp_path, "data.batch_positions=560", "data.reference_dropout=0")
    utterances = TTSTask(read_recipe(TTSRecipe, CONFIGS / "tts.yaml", recipe)).utterances
    utterances.reference_frames = 10
    rows = [np.array(row["audio_codes"]) for row in read_tokens(corpus / "tokens")[0]]
    assert sorted(map(sorted, utterances.groups)) in ([[0, 1], [2, 3]], [[0, 2], [1, 3]])

    def states(codes, durations):
        codes = codes[:, durations[0] > 0].numpy()
        width = codes.shape[1]
        return [
            (n, at)
            for n, row in enumerate(rows)
            for at in range(row.shape[1])
            if np.array_equal(row[:, at : at + width], codes)
        ]

    starts = set()
    seen = []
    for batch in map(utterances.__getitem__, range(12)):
        for item in range(2):
            ((own, _),) = states(batch["audio_codes"][item], batch["durations"][item])
            (other, start), *_ = states(batch["reference_codes"][item], batch["reference_durations"][item])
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
        (f"data.validation_tokens={unaligned}", "not aligned"),
        (f"data.validation_tokens={tokenize(corpus, tmp_path / 'sparse', '--compression-rate 0.3')}", "other options"),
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


def test_the_mini_recipe_learns_and_is_stored_without_its_codec(corpus, mini, tmp_path):
    run(
        f"tokenize {corpus}/audio {tmp_path}/tokens --model lace-mini --num-quantizers 4 --compression-rate 0.5".split()
    )
    arguments = [f"data.tokens={tmp_path}/tokens", f"output_dir={tmp_path}/run", *TINY, "steps=120", "log_every=5"]
    arguments += ["optimizer.learning_rate=6e-3"]
    train_here("lace-mini-tts.yaml", *arguments, "data.default_speaker='0'")
    for name in ("code_loss", "move_loss"):
        assert curve(tmp_path / "run", f"train/{name}")[-1] < curve(tmp_path / "run", f"train/{name}")[0] / 2
    convert_to_float16(tmp_path / "run/model", tmp_path / "small")
    assert (tmp_path / "small/model.safetensors").stat().st_size < 2e6
    small = lace_hf.load_tts(tmp_path / "small")
    assert weights_digest(small.codec) == weights_digest(mini)
    small.save_pretrained(tmp_path / "copy")
    assert '"bundled_codec": null' in (tmp_path / "copy/config.json").read_text()
    assert weights_digest(lace_hf.load_tts(tmp_path / "copy")) == weights_digest(small)


def test_the_recipe_for_new_voices_grows_from_a_model_and_learns_its_second_loss(corpus, tmp_path):
    train_here("small-tts.yaml", *settings(corpus, tmp_path, "steps=1", f"output_dir={tmp_path}/first"))
    grown = [f"grow_from={tmp_path}/first/model", "token_options.compression_rate=0.7", "mixed_precision=no"]
    train_here("lace-small-tts.yaml", *settings(corpus, tmp_path, "steps=30", "log_every=5", *grown))
    first, *_, last = curve(tmp_path / "run", "train/prior_loss")
    assert last < 0.95 * first

    frozen = ["steps=1", "optimizer.learning_rate=1e-9", "seed=5", f"output_dir={tmp_path}/start"]
    train_here("lace-small-tts.yaml", *settings(corpus, tmp_path, *grown, *frozen))
    small, start = (lace_hf.load_tts(tmp_path / name / "model") for name in ("first", "start"))
    torch.testing.assert_close(start.tracker.state_dict(), small.tracker.state_dict())


def test_the_small_recipe_has_every_auxiliary_module_and_learns(corpus, tmp_path):
    train_here("small-tts.yaml", *settings(corpus, tmp_path, "steps=30", "log_every=5"))
    config = lace_hf.load_tts(tmp_path / "run/model").config
    assert all([config.track_phonemes, config.tie_codewords, config.hold_token, config.text_dropout])
    assert curve(tmp_path / "run", "train/loss")[-1] < 0.8 * curve(tmp_path / "run", "train/loss")[0]


def test_only_the_default_speaker_goes_without_a_reference(corpus, tmp_path):
    recipe = settings(corpus, tmp_path, "data.reference_dropout=1", "data.default_speaker='1'")
    batch = TTSTask(read_recipe(TTSRecipe, CONFIGS / "tts.yaml", recipe)).utterances[0]
    has_reference = batch["reference_durations"].any(-1)[:, 0]
    assert sorted(batch["durations"][has_reference, 0].sum(-1).tolist()) == [22, 25]


@pytest.mark.parametrize("by", ["codes", "latents"])
def test_the_aligner_finds_the_true_states_from_the_tokens_alone(by):
    """Each of 12 symbols has 3 codes or a point of its own, under much noise. Symbol 1 takes no time."""
    rng = np.random.default_rng(0)
    utterances = []
    truths = []
    points = rng.normal(size=(13, 8))
    for _ in range(150):
        states = np.pad(rng.permutation(np.arange(1, 13))[: rng.integers(5, 12)], 1)
        truths.append(np.repeat(np.arange(len(states)), rng.integers(2, 7, len(states)) * (states != 1)))
        symbols = states[truths[-1]]
        codes = 3 * symbols[:, None] + rng.integers(3, size=(len(symbols), 2))
        codes = np.where(rng.random(codes.shape) < 0.2, rng.integers(39, size=codes.shape), codes)
        # One direction varies far more than the symbols do, as a pitch does.
        latents = points[symbols] + rng.normal(size=(len(symbols), 8)) * [9, *[0.4] * 7]
        utterances.append(Utterance(states, codes if by == "codes" else latents))
    emissions = CodeCounts(np.full((2, 39, 13), 1 / 39)) if by == "codes" else LatentMeans(np.zeros((13, 8)), np.eye(8))
    hmm = HMM.flat(emissions, is_phone=np.arange(13) > 1).fit(utterances, iterations=20)
    transitions = list(map(hmm.transitions, utterances))
    assert [each.sum() for each in transitions] == [len(each.states) for each in utterances]
    assert (np.concatenate([each.cumsum() - each for each in transitions]) == np.concatenate(truths)).mean() > 0.95
    assert hmm.transitions(Utterance(np.full(52, 2), utterances[0].features[:3])).tolist() == [4, 4, 4]


def test_a_stress_mark_never_takes_the_place_of_its_vowel():
    """Symbol 1 is a mark before each 2, so that either could have the vowel's sound while the other is skipped."""
    rng = np.random.default_rng(0)
    utterances = []
    points = rng.normal(size=(8, 8))
    for _ in range(100):
        states = np.pad(np.insert(rng.permutation(np.arange(3, 8)), 2, [1, 2]), 1)
        symbols = np.repeat(states, rng.integers(1, 6, len(states)) * (states != 1))
        utterances.append(Utterance(states, points[symbols] + 0.3 * rng.normal(size=(len(symbols), 8))))
    # It starts with the wrong habit, as it may in fine-tuning.
    swapped = LatentMeans(points[[0, 2, 1, 3, 4, 5, 6, 7]], np.eye(8))

    def share_with_vowel(is_phone):
        hmm = HMM.flat(swapped, is_phone).fit(utterances, iterations=10)
        paths = [transitions.cumsum() - transitions for transitions in map(hmm.transitions, utterances)]
        return np.mean([2 in each.states[path] for each, path in zip(utterances, paths, strict=True)])

    assert share_with_vowel(np.zeros(8, bool)) < 0.5
    assert share_with_vowel(np.arange(8) > 1) > 0.95
