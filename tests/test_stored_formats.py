"""What users stored must open in every later release. Never change a folder of fixtures/: add one for a new format.

`python -m tests.test_stored_formats tests/fixtures/NAME` writes a new one.
"""

import hashlib
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from pystoi import stoi
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoProcessor

import lace_hf
from lace_hf.cli.main import run
from lace_hf.data.token_sets import read_tokens, tokenize_corpus
from lace_hf.export.models import export_model
from lace_hf.format.reader import LaceReader
from lace_hf.format.records import LaceWriter
from lace_hf.tts.loading import load_model
from tests.helpers import ROOT
from tests.helpers.launching import train_here
from tests.helpers.signals import speech
from tests.helpers.stored_runs import COMMANDS, STORED, learned, weights
from tests.helpers.tiny_models import SMALL_MODEL, tiny_codec, tiny_tts

RELEASES = sorted((ROOT / "tests/fixtures").glob("*[0-9]"))
CODECS = ("spectral", "dac", "seanet", "mimi")
VOICES = {"tts": {}, "tts-small": SMALL_MODEL}
# 0.1 had no Mimi, no live chunks and no flat ids. Its training runs are in training/test_resuming.py.
MODELS = [
    (folder, kind) for folder in RELEASES for kind in (*CODECS, *VOICES) if (folder.name, kind) != ("0.1", "mimi")
]
each_release = pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)
each_later_release = pytest.mark.parametrize("folder", RELEASES[1:], ids=lambda folder: folder.name)
each_release_with_gains = pytest.mark.parametrize("folder", RELEASES[2:], ids=lambda folder: folder.name)
# Today's decoder gives up to 0.06 on the stored files, and one wrong layer of the first three gives 0.13 or more.
BAND_TOLERANCE = 0.09
RUNS = {
    "codec-run": COMMANDS["codec"],
    # New tokens and alignments would differ from one machine to the next.
    "voice-run": [
        *("finetune-tts.yaml", "model=tts", "data.source=speech", "data.tokens=voice-tokens", "data.speeds=[]"),
        *("decoder.crops=2", "log_with=null", "optimizer.name=adam"),
    ],
}


def magnitudes(audio):
    """A rebuilt phase differs from one machine to the next. These do not."""
    return torch.stft(audio.float(), 800, 400, window=torch.hann_window(800), return_complex=True).abs().contiguous()


def segments_of(block):
    """A block's codes and durations, both `(channels, layers, segments)` with zeros as padding."""
    codes, durations = np.zeros((2, *block.ends.shape[:2], block.ends.sum(-1).max()), "<i8")
    for row in np.ndindex(block.ends.shape[:2]):
        stops = np.flatnonzero(block.ends[row])
        codes[row][: len(stops)], durations[row][: len(stops)] = block.codes[row][stops], np.diff(stops, prepend=-1)
    return codes, durations


def file_facts(path, scratch):
    with path.open("rb") as stream:
        reader = LaceReader(stream)
        tokens = b"".join(array.tobytes() for block in reader.blocks() for array in segments_of(block))
    lace_hf.decode_file(path, scratch / "decoded.wav", overwrite=True)
    audio = torch.from_numpy(soundfile.read(scratch / "decoded.wav")[0]).T
    return {"tokens": torch.tensor(list(hashlib.sha256(tokens).digest())), "start": magnitudes(audio[:, :8000])}


def band_error(found, expected):
    """The relative error of `magnitudes`, pooled into 40 bands and compressed.

    The grain that a decoder adds and its phase move single bins. A wrong code moves whole bands, the quiet ones too.
    """
    found, expected = (each[:, :400].unflatten(1, (40, 10)).norm(dim=2) ** 0.3 for each in (found, expected))
    return (found - expected).norm() / expected.norm()


def assert_decodes_as_stored(path, scratch):
    found, stored = file_facts(path, scratch), load_file(path.with_suffix(".safetensors"))
    assert torch.equal(found["tokens"], stored["tokens"])
    assert band_error(found["start"], stored["start"]) < BAND_TOLERANCE


def fixed_tokens():
    codes = torch.arange(4 * 9).view(1, 4, 9) * 7 % 32
    return {"audio_codes": codes, "durations": (torch.arange(9) % 4 + 1).expand_as(codes)}


@torch.no_grad()
def model_facts(model):
    if isinstance(model, lace_hf.LaceTTSForCausalLM):
        output = model(torch.arange(1, 12)[None], **fixed_tokens(), phoneme_moves=torch.arange(9)[None] % 3)
        return {name: value.contiguous() for name, value in output.items()}
    (latents,) = model.latent_windows(torch.sin(torch.arange(3200.0) ** 1.5 / 300)[None, None])
    return {"latents": latents.contiguous(), "audio": magnitudes(model.decode(**fixed_tokens()).audio_values[0])}


def assert_same(found, path, tolerance):
    expected = load_file(path)
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert (found[name] - value).float().norm() <= tolerance * value.float().norm() * value.is_floating_point(), (
            name
        )


def test_the_decoder_and_codebooks_of_lace_mini_are_frozen(mini):
    assert mini.fingerprint() == "88f54a09ff4eca2f4bc37f94"


@each_release
def test_a_lace_file(folder, tmp_path):
    assert_decodes_as_stored(folder / "mini.lace", tmp_path)
    decoded = soundfile.info(tmp_path / "decoded.wav")
    assert (decoded.samplerate, decoded.channels, decoded.frames) == (16_000, 2, 490_001)


@each_later_release
def test_a_streamed_file_of_a_panned_voice(folder, tmp_path):
    assert_decodes_as_stored(folder / "live.lace", tmp_path)
    audio, rate = soundfile.read(tmp_path / "decoded.wav")
    assert (rate, audio.shape) == (24_000, (30_001, 2))
    assert audio[:, 1].std() / audio[:, 0].std() == pytest.approx(0.4, abs=0.05)
    assert stoi(speech(30_001).numpy(), audio[:, 0], 24_000) > 0.95


@pytest.mark.parametrize("name", ["mini", "live"])
@pytest.mark.parametrize("layer", [0, 2])
def test_one_layer_of_wrong_codes_is_told_from_the_stored_audio(name, layer, tmp_path):
    stored = ROOT / "tests/fixtures/0.3" / name
    with stored.with_suffix(".lace").open("rb") as source, (tmp_path / "wrong.lace").open("wb") as target:
        reader = LaceReader(source)
        writer = LaceWriter(target, reader.header)
        for block in reader.blocks():
            codes = block.codes[:, layer]
            codes[codes >= 0] ^= 1
            writer.write(block)
        writer.finish(reader.trailer)
    lace_hf.decode_file(tmp_path / "wrong.lace", tmp_path / "wrong.wav", end=0.5)
    found = magnitudes(torch.from_numpy(soundfile.read(tmp_path / "wrong.wav", 8000)[0]).T)
    assert band_error(found, load_file(stored.with_suffix(".safetensors"))["start"]) > BAND_TOLERANCE


@pytest.mark.parametrize("load", [AutoModel.from_pretrained, load_model])
@pytest.mark.parametrize(("folder", "kind"), MODELS, ids=lambda each: Path(each).name)
def test_a_saved_model(folder, load, kind):
    assert_same(model_facts(load(folder / kind)), folder / f"{kind}.safetensors", 0.02 if kind == "spectral" else 1e-4)
    if kind in VOICES:
        assert AutoProcessor.from_pretrained(folder / kind).tokenizer.convert_tokens_to_ids([" ", "a"]) == [1, 15]


@each_release
def test_a_token_set(folder, mini):
    rows, record = read_tokens(folder / "tokens")
    assert (record["fingerprint"], rows[0]["id"], rows[0]["num_samples"]) == (mini.fingerprint(), "clip", 24_000)
    decoded = mini.decode(*(torch.tensor([rows[0][name]]) for name in ("audio_codes", "durations"))).audio_values[0]
    assert stoi(speech().numpy(), decoded[0].numpy(), 24_000) > 0.95


@pytest.mark.parametrize("folder", RELEASES[1:2], ids=["0.2"])
@pytest.mark.parametrize("corpus", [[], ["audio/that/is/gone"]])
def test_a_set_of_flat_ids_is_upgraded_without_its_audio(folder, corpus, tmp_path):
    (old,), old_record = read_tokens(folder / "flat")
    with pytest.raises(ValueError, match="lace tokenize FOLDER --flat"):
        lace_hf.unflatten_tokens(old["input_ids"], 1024, 4)
    shutil.copytree(folder / "flat", tmp_path / "flat")
    run(["tokenize", *corpus, str(tmp_path / "flat"), "--flat"])
    (row,), record = read_tokens(tmp_path / "flat")
    assert record == old_record | {"version": 2, "ids_version": 2, "vocab_size": 4100}
    assert row == old | {"input_ids": row["input_ids"]}
    tokens = lace_hf.unflatten_tokens(row["input_ids"], 1024, 4)
    assert (tokens.audio_codes.tolist(), tokens.durations.tolist()) == ([row["audio_codes"]], [row["durations"]])
    decoded = lace_hf.load_codec("lace-small").decode(**tokens).audio_values[0, 0, :24_000]
    assert stoi(speech().numpy(), decoded.numpy(), 24_000) > 0.85


@each_release_with_gains
def test_a_set_of_flat_ids(folder):
    (row,), record = read_tokens(folder / "flat")
    tokens = lace_hf.unflatten_tokens(row["input_ids"], 1024, 4)
    assert (record["version"], record["ids_version"]) == (2, 2)
    assert (tokens.audio_codes.tolist(), tokens.durations.tolist()) == ([row["audio_codes"]], [row["durations"]])


def gain_facts(folder, scratch):
    """The audio of a quiet clip's file, and of its row in a token set."""
    mimi, ((row,), _) = lace_hf.load_codec(folder / "mimi"), read_tokens(folder / "quiet-tokens")
    lace_hf.decode_file(folder / "quiet.lace", scratch / "quiet.wav", mimi, overwrite=True)
    tokens = {name: torch.tensor([row[name]]) for name in ("audio_codes", "durations", "audio_scales")}
    assert tokens["audio_scales"].max() < 1
    in_the_file = torch.from_numpy(soundfile.read(scratch / "quiet.wav", dtype="float32")[0])
    return {"file": in_the_file, "row": mimi.decode(**tokens).audio_values.flatten()}


@each_release_with_gains
def test_a_file_and_a_token_set_with_gains(folder, tmp_path):
    assert (folder / "quiet.lace").read_bytes()[:5] == b"LACE\3"
    assert_same(gain_facts(folder, tmp_path), folder / "quiet.safetensors", 1e-3)


@each_release_with_gains
def test_an_exported_voice(folder):
    (exported,), (source,) = (
        lace_hf.speak(lace_hf.load_tts(folder / name), "Hi.", seed=0, max_new_tokens=8) for name in ("tts-onnx", "tts")
    )
    assert np.abs(source.audio).max() > 0
    np.testing.assert_allclose(exported.audio, source.audio, atol=1e-4)


def train_in(folder, name):
    """Run to step 4 in a copy of a release's folder."""
    shutil.copytree(STORED / "speech", folder / "speech", dirs_exist_ok=True)
    with chdir(folder):
        train_here(*RUNS[name], f"output_dir={name}", "steps=4", "save_every=2")
    return learned(weights(folder / name, 4))


@each_later_release
@pytest.mark.parametrize("name", RUNS)
def test_a_training_run(folder, name, tmp_path, capsys):
    found = train_in(shutil.copytree(folder, tmp_path / "copy"), name)
    assert f"Resuming from {name}/checkpoint-2" in capsys.readouterr().out
    expected = load_file(folder / f"{name}.safetensors")["finished"]
    assert (found - expected).norm() < 0.02 * (learned(weights(folder / name, 2)) - expected).norm()


def write_fixtures(folder, scratch):
    folder.mkdir()
    mini = lace_hf.load_codec("lace-mini")
    soundfile.write(scratch / "long.wav", torch.stack([speech(490_001), speech(490_001, 60_000)], 1), 16_000)
    lace_hf.encode_file(
        scratch / "long.wav", folder / "mini.lace", mini, compression_rate=[0.3, 1, 0.5], num_quantizers=3
    )
    save_file(file_facts(folder / "mini.lace", scratch), folder / "mini.safetensors")
    models = {kind: tiny_codec(kind) for kind in CODECS} | {kind: tiny_tts(**fields) for kind, fields in VOICES.items()}
    for kind, model in models.items():
        model.save_pretrained(folder / kind)
        save_file(model_facts(model), folder / f"{kind}.safetensors")
    (scratch / "speaker").mkdir()
    soundfile.write(scratch / "speaker/clip.wav", speech(), 24_000)
    tokenize_corpus(scratch / "speaker", folder / "tokens", mini)
    small = lace_hf.load_codec("lace-small")
    tokenize_corpus(scratch / "speaker", folder / "flat", small, align=False, flat=True, num_quantizers=4)
    soundfile.write(scratch / "panned.wav", speech(30_001)[:, None] * torch.tensor([1, 0.4]), 24_000)
    lace_hf.encode_file(scratch / "panned.wav", folder / "live.lace", small, chunk_seconds=0.32)
    save_file(file_facts(folder / "live.lace", scratch), folder / "live.safetensors")
    (scratch / "quiet").mkdir()
    soundfile.write(scratch / "quiet/clip.wav", 0.01 * speech(6000), 24_000)
    lace_hf.encode_file(scratch / "quiet/clip.wav", folder / "quiet.lace", models["mimi"], bandwidth=1.1)
    tokenize_corpus(scratch / "quiet", folder / "quiet-tokens", models["mimi"], bandwidth=1.1)
    save_file(gain_facts(folder, scratch), folder / "quiet.safetensors")
    export_model(models["tts"], folder / "tts-onnx", int8=False)
    tokenize_corpus(STORED / "speech", folder / "voice-tokens", models["tts"].codec)
    copy = shutil.copytree(folder, scratch / "copy")
    for name in RUNS:
        save_file({"finished": train_in(copy, name)}, folder / f"{name}.safetensors")
        shutil.copytree(copy / name / "checkpoint-2", folder / name / "checkpoint-2")
        shutil.copy(copy / name / "recipe.yaml", folder / name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        write_fixtures(Path(sys.argv[1]), Path(temporary))
