"""A call into the library leaves the caller's Accelerate and phonemizer as they were."""

import torch
from accelerate import Accelerator, PartialState
from phonemizer.backend.espeak.wrapper import EspeakWrapper

from lace_hf.data.token_sets import tokenize_corpus
from lace_hf.evaluation.runner import check_alike, distribute, on_main
from lace_hf.tts.text import phonemes
from tests.helpers.launching import fresh_accelerator


def test_accelerate_takes_a_macs_gpu_after_tokenizing(corpus, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(PartialState, "default_device", torch.device("mps"))
    with fresh_accelerator():
        tokenize_corpus(corpus / "audio", tmp_path, tiny)
        assert Accelerator().device.type == "mps"


def test_an_evaluation_leaves_accelerate_without_a_device():
    with fresh_accelerator():
        check_alike(on_main(lambda: list(distribute([1], range, 1))), "results")
        assert PartialState._shared_state == {}


def test_phonemizer_keeps_the_espeak_that_the_caller_chose(monkeypatch):
    monkeypatch.setattr(EspeakWrapper, "_ESPEAK_LIBRARY", "their library")
    monkeypatch.setattr(EspeakWrapper, "_ESPEAK_DATA_PATH", "their data")
    phonemes._backend.cache_clear()
    assert phonemes.phonemize("the", "en-us").startswith("ð")
    assert (EspeakWrapper._ESPEAK_LIBRARY, EspeakWrapper._ESPEAK_DATA_PATH) == ("their library", "their data")
