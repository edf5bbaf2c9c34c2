"""Every page's commands and Python run in order, at a tiny size. The commands of the results are only parsed."""

import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

import numpy as np
import pytest
import torch

from lace_hf import LaceCodecModel, flatten_tokens
from lace_hf.cli.main import parse
from lace_hf.training import catalog
from tests.helpers.doc_runner import fill_hub, follow, stand_in_mimi
from tests.helpers.manual import DOCS, PAGES, blocks, command_lines, name_of, parser_of, without_launcher
from tests.helpers.signals import speech
from tests.helpers.stand_in_hub import serving
from tests.helpers.subprocesses import run_python

WITH_CODE = [page for page in PAGES if {"sh", "python"} & {language for language, _ in blocks(page)}]
RESULTS = [page for page in WITH_CODE if page.parent == DOCS / "results"]
ONNX_GUIDE = DOCS / "guides/onnx.md"


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    """One process for all pages, which knows no Hub but the stand-in."""
    folder = tmp_path_factory.mktemp("hub")
    with serving() as hub, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        environment = hub.environment(folder / "home") | {"HF_HUB_CACHE": str(folder / "home/hub")}
        with patch.dict(os.environ, environment | {"ACCELERATE_USE_CPU": "true", "CUDA_VISIBLE_DEVICES": ""}):
            process.submit(os.getpid)  # The first task starts the process.
        fill_hub(hub, folder)
        yield process


@pytest.mark.parametrize("page", [page for page in WITH_CODE if page not in (*RESULTS, ONNX_GUIDE)], ids=name_of)
def test_a_page_runs_from_top_to_bottom(page, reader, tmp_path):
    printed = reader.submit(follow, page, tmp_path).result(timeout=400)
    assert printed
    # The commands go on without a metric, a clip or a rater's file that they cannot use.
    assert not re.findall(r".*(?:unavailable|leaves out|[Ll]eft out|Skipped).*", printed)


def test_the_onnx_guide_runs_and_decodes_without_torch_as_the_codec_does(reader, tmp_path):
    assert reader.submit(follow, ONNX_GUIDE, tmp_path).result(timeout=400)
    codec, texts = LaceCodecModel.from_backbone(stand_in_mimi()), [text for _, text in blocks(ONNX_GUIDE)]
    first = next(index for index, text in enumerate(texts) if "import onnxruntime" in text)
    forbid = "import sys; sys.modules.update(torch=None, transformers=None, lace_hf=None)"
    program = "\n".join([forbid, *texts[first:], "np.savez('out.npz', [whole, streamed], from_ids)"])

    clip = speech(60_001)[None, None]
    scaled, plain = codec.encode(clip), codec.encode(clip, num_quantizers=3, compression_rate=0.5)
    # The scale changes within a piece of the stream, and between two.
    scaled.audio_scales = torch.tensor([[0.5] * 6 + [0.1] * 6 + [0.25] * 20])
    assert plain.audio_scales is None
    assert plain.durations.max() > 1
    for tokens in (scaled, plain):
        np.savez(tmp_path / "tokens.npz", **{name: values[0].numpy() for name, values in tokens.items()})
        np.save(tmp_path / "ids.npy", flatten_tokens(tokens, codec.config.codebook_size)[0])
        run_python("-c", program, cwd=tmp_path)
        decoded, from_ids = np.load(tmp_path / "out.npz").values()
        expected = codec.decode(**tokens).audio_values[0].numpy()
        assert expected.std() > 1e-3
        # The guide's export has 16-bit weights.
        rounding = 3e-3 * np.abs(expected).max()
        np.testing.assert_allclose(decoded, expected.repeat(2, 0), atol=rounding)
        np.testing.assert_allclose(*decoded, atol=1e-6)
        unscaled = codec.decode(tokens.audio_codes, tokens.durations).audio_values.flatten()
        np.testing.assert_allclose(from_ids.ravel(), unscaled, atol=3e-3 * unscaled.abs().max())


@pytest.mark.parametrize("page", RESULTS, ids=name_of)
def test_the_commands_of_a_result_are_accepted(page):
    assert {language for language, _ in blocks(page)} == {"sh"}
    for words in command_lines("".join(text for _, text in blocks(page))):
        words = ["cpu" if word == "cuda" else word for word in words]
        name, arguments = ("lace_hf", words[1:]) if words[0] == "lace" else without_launcher(words)
        if name == "lace_hf":
            if getattr(parsed := parse(arguments), "recipe", None):
                catalog.read(parsed.recipe, parsed.overrides)
        else:
            parser_of(name).parse_args(arguments)
