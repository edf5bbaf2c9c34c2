import copy
import itertools

import pytest
import soundfile
import torch
from torch.overrides import TorchFunctionMode
from transformers import CompileConfig, GenerationConfig, TopPLogitsWarper

from lace_hf import PAPER_SAMPLING
from lace_hf.cli.main import run
from lace_hf.tts import decoders, stepper
from lace_hf.tts.sampling import Sampling, sample, sample_codes, sample_durations, sample_noise, sample_transitions
from tests.helpers.signals import speech
from tests.helpers.tiny_models import HOP, SMALL_MODEL, biased, tiny_tts
from tests.helpers.tts_inputs import SPEECH, collate, prompt

UNCONSTRAINED = Sampling(**PAPER_SAMPLING)


def longest_run(output, layer):
    segments = zip(output.audio_codes[0, layer].tolist(), output.durations[0, layer].tolist(), strict=True)
    return max(sum(duration for _, duration in run) for _, run in itertools.groupby(segments, lambda pair: pair[0]))


def noise(sampling, batch=20_000):
    return sample_noise(sampling, torch.empty(batch, 1), tracks_phonemes=True, is_first=False, generator=None)


def sped_up(model, monkeypatch):
    """A copy with the linear layers that a larger model gets."""
    monkeypatch.setattr(decoders, "_LEAST_WEIGHTS", 1)
    model = copy.deepcopy(model)
    decoders.speed_up_linear_layers(model)
    assert type(model.decoder.layers[0].attention.dense) is decoders.FewRowsLinear
    return model


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("reference", [0, 2, 9])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_cached_logits_equal_teacher_forced_ones(any_tts, reference, cache, monkeypatch):
    seen, predict = [], type(any_tts).predict_steps
    monkeypatch.setattr(type(any_tts), "predict_steps", lambda *inputs: seen.append(predict(*inputs)) or seen[-1])
    # Both kinds of cache have to grow.
    monkeypatch.setattr(stepper, "_LEAST_CAPACITY", 2)
    monkeypatch.setattr(stepper, "_LEAST_ROOM", 0)
    inputs = collate([prompt(3, reference), prompt(18, 5)])
    output = any_tts.generate(**inputs, cache_implementation=cache, max_new_tokens=12, seed=0, temperature=50)
    monkeypatch.undo()
    with torch.no_grad():
        forced = any_tts(**inputs, **{name: output.get(name) for name in SPEECH})
    assert len(seen) > 8
    expected = (forced.logits, forced.duration_logits, forced.move_logits)
    for cached, whole in zip(zip(*(each.logits for each in seen), strict=True), expected, strict=True):
        torch.testing.assert_close(None if cached[0] is None else torch.cat(cached, 1), whole, atol=2e-4, rtol=1e-5)


def test_the_step_compiles_into_one_graph(any_tts, monkeypatch):
    any_tts = sped_up(any_tts, monkeypatch)
    graphs, inputs = [], prompt(20) | {"seed": 0, "guidance_scale": 2, "protect_timing": True, "max_new_tokens": 6}
    config = CompileConfig(fullgraph=True, mode=None, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    torch.compiler.reset()
    compiled, expected = any_tts.generate(**inputs, compile_config=config), any_tts.generate(**inputs)
    other = inputs | prompt(7) | {"temperature": 0.7, "stopping_criteria": [lambda *_: torch.tensor([False])]}
    any_tts.generate(**other, compile_config=config)
    assert len(graphs) == 1
    assert "topk" in graphs[0].code
    assert torch.equal(compiled.audio_codes, expected.audio_codes)


class Reads(TorchFunctionMode):
    """Counts the calls that need a tensor's values on the host."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        names = ("cpu", "numpy", "item", "tolist", "equal", "nonzero", "__bool__", "__int__", "__float__", "__index__")
        self.count += function.__name__ in names
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_step_reads_nothing_from_the_device(any_tts, cache, monkeypatch):
    counts, take_step = [], stepper.take_step

    def counted(*inputs):
        with Reads() as reads:
            stepped = take_step(*inputs)
        counts.append(reads.count)
        return stepped

    monkeypatch.setattr(stepper, "take_step", counted)
    settings = {"guidance_scale": 2, "protect_timing": True, "top_k": 9, "cache_implementation": cache}
    any_tts.generate(**collate([prompt(3, 2), prompt(18, 5)]), **settings, max_new_tokens=4, seed=0)
    # The first step is that of the prompt, in whose mask transformers looks for padding.
    assert counts[1:] == [0] * 6


def test_the_loop_waits_once_in_as_many_steps_as_the_last_layer_is_behind(tts):
    endless, counts = biased(tts, end=-30), []
    for segments in (6, 6, 36):
        with Reads() as reads:
            endless.generate(**prompt(20), max_new_tokens=segments, seed=0)
        counts.append(reads.count)
    assert counts[2] - counts[1] == 30 / (tts.num_layers - 1)


@pytest.mark.parametrize("guidance_scale", [1, 2])
def test_greedy_output_is_the_same_alone_and_in_a_batch(any_tts, guidance_scale):
    items, settings = [prompt(3, 2), prompt(8, 0), prompt(5, 9)], {"do_sample": False, "guidance_scale": guidance_scale}
    together = any_tts.generate(**collate(items), **settings)
    assert len(set(together.audio_lengths.tolist())) > 1
    for index, item in enumerate(items):
        alone = any_tts.generate(**item, **settings)
        assert torch.equal(together.audio_codes[index, :, : alone.audio_codes.shape[-1]], alone.audio_codes[0])
        assert torch.equal(together.audio[index], alone.audio[0])
        assert together.stop_reasons[index] == alone.stop_reasons[0]


def test_guidance_of_0_speaks_a_blank_text(any_tts):
    inputs = prompt()
    other = inputs | {"input_ids": inputs["input_ids"] + 1}

    def first_codes(text, scale):
        return [
            int(any_tts.generate(**text, guidance_scale=scale, seed=n, max_new_tokens=1).audio_codes[0, 0, 0])
            for n in range(12)
        ]

    assert first_codes(inputs, 0) == first_codes(other, 0)
    assert first_codes(inputs, 30) != first_codes(other, 30)


def test_a_tracking_model_ends_when_it_has_passed_its_text_and_not_before():
    output = tiny_tts(**SMALL_MODEL).generate(**collate([prompt(3), prompt(30), prompt(9, 0)]), temperature=50, seed=0)
    assert output.stop_reasons == ["end"] * 3
    for moves, durations, symbols in zip(output.phoneme_moves, output.durations[:, 0], (3, 30, 9), strict=True):
        states = moves[durations > 0].cumsum(0)
        assert states[-2] < symbols + 2 <= states[-1]


def test_the_faster_products_for_a_few_rows_give_the_same_logits(any_tts, monkeypatch):
    inputs = prompt() | {"guidance_scale": 2, "do_sample": False, "max_new_tokens": 4, "output_scores": True}
    expected = any_tts.generate(**inputs).scores
    torch.testing.assert_close(sped_up(any_tts, monkeypatch).generate(**inputs).scores, expected, atol=1e-3, rtol=1e-4)


def test_a_seed_repeats_a_sample(tts):
    inputs = prompt()
    first, again, other = (tts.generate(**inputs, seed=seed).audio_codes.tolist() for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("layers", [1, 2, 6])
@pytest.mark.parametrize("constraints", [{}, PAPER_SAMPLING])
def test_an_untrained_model_at_a_high_temperature_gives_valid_tokens_and_stops(layers, constraints):
    output = tiny_tts(layers).generate(
        **collate([prompt(2, 3, layers=layers)] * 12), **constraints | {"temperature": 50, "top_p": 1}
    )
    assert set(output.stop_reasons) == {"end", "length"}
    assert 0 <= output.audio_codes.min() <= output.audio_codes.max() < 32
    assert (output.durations == output.durations[:, :1]).all()
    assert set(output.durations.flatten().tolist()) == {0, 1, 2, 3, 4}
    assert [len(audio) for audio in output.audio] == (output.durations[:, -1].sum(-1) * HOP).tolist()


def test_a_model_that_never_ends_is_cut_off_in_proportion_to_the_text(tts):
    output = biased(tts, end=-30).generate(**collate([prompt(5), prompt(20)]))
    assert output.stop_reasons == ["length", "length"]
    assert (output.audio_lengths / 24_000).tolist() == pytest.approx([1 + 5 * 0.2, 1 + 20 * 0.2], abs=4 / 75)


def test_a_model_that_ends_at_once_still_says_one_segment(tts):
    output = biased(tts, end=30).generate(**prompt())
    assert (output.stop_reasons, output.audio_codes.shape) == (["end"], (1, 4, 1))


@pytest.mark.parametrize("code", [0, 13, 31])
@pytest.mark.parametrize("do_sample", [True, False])
def test_a_long_repeat_in_a_deeper_layer_is_discouraged_but_not_forbidden(tts, code, do_sample):
    looping, inputs = biased(tts, code, end=-30), prompt(20)
    constrained, plain = (looping.generate(**inputs, do_sample=do_sample, **more) for more in ({}, PAPER_SAMPLING))
    assert all(8 < longest_run(constrained, layer) < 150 for layer in (1, 2, 3))
    assert longest_run(plain, 1) > 300


def test_nucleus_sampling():
    logits = torch.tensor([0.5, 0.35, 0.1, 0.05]).log().expand(20_000, -1)
    fractions = sample(logits, UNCONSTRAINED, torch.rand(20_000)).bincount(minlength=4) / 20_000
    assert fractions.tolist() == pytest.approx([0.5 / 0.85, 0.35 / 0.85, 0, 0], abs=0.01)
    assert sample(logits, Sampling(top_k=1), torch.rand(20_000)).max() == 0


@pytest.mark.parametrize("top_p", [1e-6, 0.3, 0.8, 0.99])
def test_the_nucleus_is_that_of_transformers(top_p):
    logits, uniform = torch.randn(500, 200) * torch.linspace(0.1, 9, 500)[:, None], torch.rand(500)
    expected = sample(TopPLogitsWarper(top_p)(None, logits), Sampling(top_p=1), uniform)
    assert torch.equal(sample(logits, Sampling(top_p=top_p), uniform), expected)


def test_the_nucleus_does_not_cut_off_the_end_token():
    logits, recent = torch.tensor([0.9, 0.05, 0.05]).log().expand(20_000, 1, -1), torch.zeros(20_000, 1, 0)
    assert (sample_codes(logits, recent, UNCONSTRAINED, noise(UNCONSTRAINED)) == 2).sum() == 0
    assert (sample_codes(logits, recent, Sampling(), noise(Sampling())) == 2).float().mean() == pytest.approx(
        0.05, abs=0.01
    )


def test_a_low_temperature_leaves_protected_timing_alone():
    logits, recent = torch.tensor([0.6, 0.3, 0.1, 0]).log().expand(20_000, -1), torch.ones(20_000, 1, 1).long()
    cold = Sampling(temperature=0.01, protect_timing=True)

    def fractions(choices):
        return (choices.flatten().long().bincount(minlength=4) / 20_000).tolist()

    assert fractions(sample_codes(logits[:, None], recent, cold, noise(cold))) == pytest.approx(
        [0.7, 0.3, 0, 0], abs=0.01
    )
    assert fractions(sample_durations(logits, cold, noise(cold)) - 1) == pytest.approx([0.6, 0.3, 0.1, 0], abs=0.01)
    assert fractions(sample_transitions(logits, torch.ones(20_000), cold, noise(cold))) == pytest.approx(
        [0.6, 0.4, 0, 0], abs=0.01
    )


@pytest.mark.parametrize(("quantile", "steps"), [(0.3, 2), (0.5, 4), (0.8, 8)])
def test_steady_timing_samples_only_the_codes(quantile, steps):
    steady = Sampling(top_p=1, steady_timing=True, stay_quantile=quantile)
    logits = torch.tensor([0.8, 0.05, 0.15, 0]).log().expand(500, -1)
    assert set(sample_durations(logits.flip(-1), steady, noise(steady, 500)).tolist()) == {4}
    assert set(sample_codes(logits[:, None], torch.ones(500, 1, 0), steady, noise(steady, 500)).flatten().tolist()) == {
        0,
        1,
        2,
    }
    # A self-loop has a probability of 0.8, so the fraction of states that end within n steps is 1 - 0.8**n.
    moves = [
        set(sample_transitions(logits, torch.full([500], 0.8**step), steady, noise(steady, 500)).tolist())
        for step in range(steps)
    ]
    assert moves == [{0}] * (steps - 1) + [{2}]


@pytest.mark.parametrize(("repeats", "escapes"), [(4, 0), (5, 0.1)])
def test_repetition_aware_sampling_resamples_a_stuck_code(repeats, escapes):
    logits = torch.tensor([0.9, 0.1, 0]).log().expand(20_000, 1, -1)
    recent = torch.tensor([0] * 20 + [1] * (10 - repeats) + [0] * repeats).expand(20_000, 1, -1)
    assert sample_codes(logits, recent, Sampling(), noise(Sampling())).float().mean() == pytest.approx(
        escapes, abs=0.01
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"topp": 1}, "Did you mean top_p"),
        ({"temperature": 0}, "do_sample=False"),
        ({"stay_quantile": 1}, "below 1"),
        ({"guidance_scale": 2}, "text_dropout"),
        ({"max_length": 3}, "leaves no room"),
        ({"num_return_sequences": 2, "do_sample": False}, "do_sample=True"),
        ({"generation_config": GenerationConfig(num_beams=4)}, "no num_beams"),
    ],
)
def test_bad_settings_are_refused(tts, settings, message):
    with pytest.raises(ValueError, match=message):
        tts.generate(**prompt(), **settings)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("compile_config", [None, CompileConfig(fullgraph=True)])
def test_cuda_generates(tts, compile_config):
    output = copy.deepcopy(tts).cuda().generate(**prompt(), seed=0, compile_config=compile_config)
    assert len(output.audio[0]) == output.durations[0, 0].sum() * HOP


class TestCommand:
    @pytest.fixture(autouse=True)
    def _folder(self, tts, wav, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        tts.save_pretrained("model")
        soundfile.write("silent.wav", torch.zeros(24_000), 24_000)
        soundfile.write("short.wav", speech(2000), 24_000)

    def test_a_seed_repeats_the_file(self, tmp_path):
        for name in ("a.wav", "b.wav"):
            run(["speak", "Hello. It’s 5 o’clock.", name, "--model", "model", "--voice", "speech.wav", "--seed", "3"])  # noqa: RUF001
        assert soundfile.info("a.wav").frames > 0
        assert (tmp_path / "a.wav").read_bytes() == (tmp_path / "b.wav").read_bytes()

    @pytest.mark.parametrize(
        ("text", "flags", "message"),
        [
            (" ", "", "text is empty"),
            ("?! ...", "", "no phonemes"),
            ("Hi. 你好", "", "Chinese"),
            ("Hi.", "--format flac", "suffix"),
            ("Hi.", "--voice silent.wav", "silent"),
            ("Hi.", "--voice short.wav", "too short"),
            ("Hi.", "--model lace-mini", "not a text-to-speech model"),
        ],
    )
    def test_bad_input_gets_one_error_and_no_file(self, tmp_path, text, flags, message):
        before = set(tmp_path.iterdir())
        with pytest.raises(SystemExit, match=message):
            run(["speak", text, "out.wav", "--model", "model", *flags.split()])
        assert set(tmp_path.iterdir()) == before
