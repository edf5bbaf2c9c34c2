"""What users do on a GPU gives what it gives on a CPU, but for rounding."""

import copy
import json

import numpy as np
import pytest
import soundfile
import torch
from transformers import CompileConfig

import lace_hf
from lace_hf.cli.main import run
from lace_hf.data.token_sets import read_tokens
from lace_hf.quantization.segments import expand
from lace_hf.tts import stepper
from tests.helpers.corpora import tokenize
from tests.helpers.launching import curve, launch
from tests.helpers.signals import speech
from tests.helpers.tiny_models import HOP, SMALL_MODEL, biased, tiny_tts
from tests.helpers.tts_inputs import collate, prompt

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
GPU = "cuda"


def distance(audio, reference):
    """Between magnitudes, as a fraction of the reference's. A rebuilt phase changes with the least rounding."""
    window = torch.hann_window(1024)
    ours, theirs = (
        torch.as_tensor(each).cpu().float().stft(1024, window=window, return_complex=True).abs()
        for each in (audio, reference)
    )
    return float((ours - theirs).norm() / theirs.norm())


@pytest.mark.parametrize("model", ["lace-small", "lace-mini"])
@pytest.mark.parametrize("flags", ["", "--chunk-seconds 0.96", "--bandwidth 3", "--compression-rate 1 --beam-size 2"])
def test_a_file_of_one_device_decodes_on_the_other(model, flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stereo = torch.stack([speech(96_000), speech(96_000, 50_000)], -1)
    soundfile.write("in.wav", stereo, 24_000)
    distances = {}
    for encoder in ("cpu", GPU):
        run(f"encode in.wav {encoder}.lace --model {model} --device {encoder} {flags}".split())
        for decoder in ("cpu", GPU):
            run(f"decode {encoder}.lace {encoder}-{decoder}.wav --device {decoder}".split())
            distances[encoder, decoder] = distance(soundfile.read(f"{encoder}-{decoder}.wav")[0].T, stereo.T)
    assert distances["cpu", "cpu"] < 0.7
    assert distances == pytest.approx(dict.fromkeys(distances, distances["cpu", "cpu"]), rel=0.1)


def test_audio_of_several_windows(codec):
    audio = speech(24_000 * 70)[None, None]
    on_gpu = copy.deepcopy(codec).to(GPU)
    tokens = on_gpu.encode(audio)
    assert distance(on_gpu.decode(**tokens).audio_values[0], codec.decode(**tokens).audio_values[0]) < 0.05


def test_streaming(codec):
    on_gpu = copy.deepcopy(codec).to(GPU)
    encoder = on_gpu.live_encoder(chunk_seconds=0.32)
    chunks = [tokens for piece in speech().split(1000) for tokens in encoder.push(piece)] + list(encoder.flush())
    here, there = (
        torch.cat([*map(each.push, chunks), each.flush()]) for each in (on_gpu.live_decoder(), codec.live_decoder())
    )
    assert len(here) == 24_000
    assert distance(here, there) < 0.05


def test_tokenizing_gives_the_codes_of_encode(corpus, tmp_path):
    codec = lace_hf.load_codec(corpus / "codec").to(GPU)
    alone, batched = (
        read_tokens(tokenize(corpus, tmp_path / str(size), f"--device {GPU} --batch-size {size}"))[0] for size in (1, 4)
    )
    assert list(batched["num_samples"]) == list(alone["num_samples"])
    for row in alone.with_format("torch"):
        audio = torch.from_numpy(soundfile.read(corpus / f"audio/{row['id']}.wav", dtype="float32")[0])
        tokens = lace_hf.union_align(codec.encode(audio[None, None], compression_rate=0.7, anchor_layer=2))
        expected = expand(tokens.audio_codes[0], tokens.durations[0]).cpu()
        assert torch.equal(expand(row["audio_codes"], row["durations"]), expected)


@pytest.mark.launch
def test_the_launcher_evaluates_on_the_gpu(openslr, tmp_path):
    command = ["evaluate", str(openslr), "--split", "dev.clean", "--metrics", "stoi", "--json"]
    run([*command, f"{tmp_path}/cpu.json"])
    launch("-m", "lace_hf", *command, tmp_path / "gpu.json", on_gpu=True)
    cpu, gpu = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("cpu", "gpu"))
    assert gpu["setup"]["device"] == GPU
    assert gpu["metrics"]["stoi"]["value"] == pytest.approx(cpu["metrics"]["stoi"]["value"], abs=0.02)


@pytest.mark.parametrize("stream", [False, True])
def test_the_bundled_voice_speaks(stream):
    voice, _ = soundfile.read(lace_hf.MINI_VOICES["john"])
    models = [lace_hf.load_tts("lace-mini-tts").to(device) for device in ("cpu", GPU)]
    expected, audio = (
        np.concatenate(
            [part.audio for part in lace_hf.speak(model, "Good morning. How are you?", voice, seed=0, stream=stream)]
        )
        for model in models
    )
    assert len(audio) == pytest.approx(len(expected), rel=0.25)
    assert audio.std() == pytest.approx(expected.std(), rel=0.4)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_tts_step_never_waits_for_the_gpu(any_tts, cache, monkeypatch):
    steps, take_step = [], stepper.take_step

    def strict(*inputs):
        torch.cuda.set_sync_debug_mode("error" if steps else "default")
        try:
            steps.append(take_step(*inputs))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return steps[-1]

    monkeypatch.setattr(stepper, "take_step", strict)
    settings = {"guidance_scale": 2, "protect_timing": True, "cache_implementation": cache, "max_new_tokens": 6}
    copy.deepcopy(any_tts).to(GPU).generate(**collate([prompt(3, 2), prompt(18, 5)]), **settings)
    assert len(steps) > 3


def test_the_compiled_tts_step_gives_the_eager_logits_while_its_cache_grows(tts, monkeypatch):
    monkeypatch.setattr(stepper, "_LEAST_CAPACITY", 32)
    model, inputs = biased(tts, end=-30).to(GPU), prompt(10, 2) | {"max_new_tokens": 30, "output_logits": True}
    eager, compiled = (
        model.generate(**inputs, seed=0, compile_config=config) for config in (None, CompileConfig(fullgraph=True))
    )
    assert torch.equal(compiled.audio_codes, eager.audio_codes)
    torch.testing.assert_close(compiled.logits, eager.logits, atol=1e-3, rtol=1e-3)


@pytest.mark.launch
@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_a_voice_is_fine_tuned(precision, corpus, tmp_path):
    tiny_tts(**SMALL_MODEL).save_pretrained(tmp_path / "base")
    places = [f"model={tmp_path}/base", f"data.source={corpus}/audio", f"output_dir={tmp_path}/run"]
    more = ["steps=60", "decoder.crops=2", "optimizer.learning_rate=5e-3", f"mixed_precision={precision}"]
    launch("training/train_tts.py", "training/configs/finetune-tts.yaml", *places, *more, on_gpu=True)
    first, *_, last = curve(tmp_path / "run", "train/loss")
    assert last < 0.9 * first
    run(f"speak Hello. {tmp_path}/out.wav --model {tmp_path}/run/model --device {GPU}".split())
    assert soundfile.info(tmp_path / "out.wav").frames > HOP
