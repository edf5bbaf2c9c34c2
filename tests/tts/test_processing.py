import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soxr
import torch
from transformers import AutoTokenizer

from lace_hf import LacePhonemeTokenizer, LaceTTSConfig, normalize_text
from lace_hf.tts.text import phonemes
from tests.helpers.signals import speech
from tests.helpers.subprocesses import run_python

TOKENIZER = LacePhonemeTokenizer()
PROCESSOR = LaceTTSConfig().processor()


def spoken(text, tokenizer=TOKENIZER):
    return tokenizer.decode(tokenizer(text)["input_ids"])


def test_text_becomes_ipa_with_its_punctuation():
    assert spoken("Hello, world!") == "həlˈoʊ, wˈɜːld!"  # noqa: RUF001


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        ("\ufeff“It’s\r\n here.”", '"It\'s here."'),  # noqa: RUF001
        ("3.5", "three point five"),
        ("So - well—no -- a well-fed one…", "So, well, no, a well-fed one."),
        ("cafe\u0301\u00a0here", "café here"),
        ("Mr. Lee at 10:30, **not** .5 of example.com", "Mister Lee at ten thirty, not point five of example dot com"),
        ("1,000", "one thousand"),
        ("TELL US WHY IT BROKE", "tell us why it broke"),
        ("a <pad> b", "a (pad) b"),
    ],
)
def test_text_as_people_type_it(typed, plain):
    spaces_and_stress = dict.fromkeys([0x20, 0x2C8, 0x2CC])
    assert spoken(typed).translate(spaces_and_stress) == spoken(plain).translate(spaces_and_stress)


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("en-us", "Bach's naïve button — $5 & 10% 😀"),
        ("de", "Schöne Grüße"),
        ("fr-fr", "Un bon vin, le weekend"),
    ],
)
def test_no_phoneme_is_dropped(language, text):
    assert spoken(text, LacePhonemeTokenizer(language=language)) == phonemes.phonemize(
        normalize_text(text, language), language
    )


@pytest.mark.parametrize(
    ("text", "message"), [("", "empty"), (" \n", "empty"), ("?!", "no phonemes"), ("--", "no phonemes")]
)
def test_text_with_nothing_to_say_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        PROCESSOR(["Fine.", text])


def test_an_unknown_symbol_is_refused():
    with pytest.raises(ValueError, match=r"lacks: \['€'\]"):
        LacePhonemeTokenizer(do_phonemize=False)("a€")


def test_many_calls_and_threads_share_one_backend():
    texts = [f"Sentence {number}." for number in range(1500)]
    serial, built = [spoken(text) for text in texts], phonemes._backend.cache_info().misses
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda text: spoken(text, TOKENIZER), texts)) == serial
    assert spoken(texts[0], pickle.loads(pickle.dumps(TOKENIZER))) == serial[0]
    assert phonemes._backend.cache_info().misses == built


def test_the_tokenizer_saves_its_language_and_symbols(tmp_path):
    LaceTTSConfig(language="de", symbols="ba").save_pretrained(tmp_path)
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    assert (type(loaded), loaded.language, loaded.get_vocab()) == (
        LacePhonemeTokenizer,
        "de",
        {"<pad>": 0, "b": 1, "a": 2},
    )


def test_without_espeak_the_cause_is_named_and_the_rest_works(tmp_path):
    script = """
import sys, torch, lace_hf
lace_hf.load_codec("lace-mini")(torch.zeros(1, 1, 100))
assert len(lace_hf.LacePhonemeTokenizer(do_phonemize=False)("haɪ")["input_ids"]) == 3
assert "phonemizer" not in sys.modules
for installed in (False, True):
    sys.modules.pop("phonemizer.backend", None) if installed else sys.modules.update({"phonemizer.backend": None})
    try:
        lace_hf.LacePhonemeTokenizer()("Hi")
    except (ImportError, OSError) as error:
        print(error)
"""  # noqa: RUF001
    (tmp_path / "broken.so").write_text("not a library")
    lines = run_python("-c", script, PHONEMIZER_ESPEAK_LIBRARY=str(tmp_path / "broken.so")).stdout.splitlines()
    assert 'pip install ".[tts]"' in lines[0]
    assert all(words in lines[1] for words in ("espeak-ng did not load", "broken.so", "PHONEMIZER_ESPEAK_LIBRARY"))


NOISE = np.random.default_rng(0).normal(0, 0.1, 72_000)
HUM = sum(0.1 * np.sin(np.arange(72_000) * 2 * np.pi * hertz / 24_000) for hertz in (100, 200, 300))


@pytest.mark.parametrize("gain", [1, 0.01])
@pytest.mark.parametrize("background", [0 * HUM, HUM / 5, NOISE / 3])
def test_speech_is_found_beside_a_louder_noise(background, gain):
    said = gain * (speech(72_000).numpy() + background)
    (kept,) = PROCESSOR("One.", np.concatenate([gain * 2 * NOISE, np.zeros(72_000), said]), 24_000).reference_values
    assert float(kept.square().sum()) == pytest.approx(np.square(said).sum(), rel=0.1)


def test_a_reference_is_resampled():
    (kept,) = PROCESSOR("One.", soxr.resample(speech().numpy(), 24_000, 48_000), 48_000).reference_values
    torch.testing.assert_close(kept[0], speech(), atol=0.02, rtol=0)


def test_a_reference_is_cut_to_its_loudest_3_seconds():
    clip = torch.cat([torch.zeros(100_000), speech(72_000), torch.zeros(50_000)])
    inputs = PROCESSOR(["One.", "Number two."], clip, 24_000)
    assert inputs.reference_values.shape == (2, 1, 72_000)
    assert inputs.reference_values[0].square().sum() == pytest.approx(float(clip.square().sum()), rel=1e-3)
    assert inputs.attention_mask[0].sum() < inputs.attention_mask[1].sum()


@pytest.mark.parametrize(
    ("audio", "rate", "message"),
    [
        (np.full(24_000, 0.3), 24_000, "silent"),
        (speech(4000), 24_000, "too short"),
        (speech(), None, "Pass the audio's sampling_rate"),
        (NOISE, 24_000, "no speech"),
        (HUM, 24_000, "no speech"),
        (HUM + NOISE / 5, 24_000, "no speech"),
        (np.concatenate([0 * HUM, HUM]), 24_000, "no speech"),
        (NOISE * (np.arange(len(NOISE)) % 6000 < 200), 24_000, "no speech"),
        ([speech()] * 3, 24_000, "3 reference clips for 2 texts"),
    ],
)
def test_a_bad_reference_is_refused(audio, rate, message):
    with pytest.raises(ValueError, match=message):
        PROCESSOR(["One.", "Two."], audio, rate)
