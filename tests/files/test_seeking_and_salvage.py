"""`lace decode --start --end`, and `--salvage`."""

import io
import itertools
import re

import numpy as np
import pytest
import soundfile
import torch

from lace_hf import decode_file, encode_file
from lace_hf.cli.main import run
from lace_hf.format.contents import LaceFileError
from tests.helpers.recordings import Pipe
from tests.helpers.signals import speech
from tests.helpers.tiny_models import tiny_codec

SECONDS = 2.2


@pytest.fixture
def pack(tmp_path, monkeypatch):
    """Encodes two channels in blocks of 0.4 s, and returns a function that decodes a stretch of them."""
    monkeypatch.setattr("lace_hf.quantization.budget._LONGEST_SPAN_SECONDS", 0.4)

    def packed(codec, rate=24_000, crosstalk=0):
        channels = torch.stack([speech(round(SECONDS * rate), start) for start in (6000, 50_000)], 1)
        channels += crosstalk * channels.flip(1)
        soundfile.write(tmp_path / "in.wav", channels, rate)
        encode_file(tmp_path / "in.wav", tmp_path / "a.lace", codec)

        def decoded(start=0.0, end=None, codec=codec):
            decode_file(tmp_path / "a.lace", tmp_path / "out.wav", codec, True, start, end)
            return soundfile.read(tmp_path / "out.wav")[0]

        return decoded

    return packed


@pytest.mark.parametrize(
    ("backbone", "rate", "window", "context"),
    [("spectral", 24_000, 0.4, 0.2), ("seanet", 44_100, 0.307, 1), ("dac", 8000, 0.4, 0), ("dac", 16_000, None, 1)],
)
@pytest.mark.parametrize("crosstalk", [0, 0.6])
def test_stretches_join_into_the_whole(pack, backbone, rate, window, context, crosstalk):
    decoded = pack(tiny_codec(backbone, window_seconds=window, context_seconds=context), rate, crosstalk)
    cuts = [0, 0.01, 0.8, 1.2001, 1.5, 2.19, 99]
    parts = [decoded(*pair) for pair in itertools.pairwise(cuts)]
    assert decoded().std() > 0.003
    np.testing.assert_allclose(np.concatenate(parts), decoded(), atol=1e-4)


def test_the_window_may_have_changed_since_encoding(pack):
    decoded, other = pack(tiny_codec(window_seconds=0.4)), tiny_codec(window_seconds=0.52, context_seconds=0.1)
    np.testing.assert_array_equal(decoded(1.4, 2, other), decoded(codec=other)[33_600:48_000])


def test_only_the_windows_of_the_stretch_are_decoded(pack):
    codec, calls = tiny_codec(window_seconds=0.8, context_seconds=0.1), []
    decoded = pack(codec)
    codec.backbone.decoder.register_forward_hook(lambda *_: calls.append(1))
    assert len(decoded(1.1, 1.15)) == 1200
    assert len(calls) == 2, "one window in each channel"


@pytest.mark.parametrize("damage", ["payload", "length", "marker", "cut out"])
def test_the_audio_around_a_damaged_block_still_decodes(pack, tmp_path, damage):
    decoded = pack(codec := tiny_codec("seanet", window_seconds=0.4, context_seconds=0.2))
    whole, data = decoded(), bytearray((tmp_path / "a.lace").read_bytes())
    block = list(re.finditer(b"\xac\xe2B", data))[2].start()
    if damage == "cut out":
        del data[block + 20 : block + 40]
    else:
        data[block + {"marker": 0, "length": 3, "payload": 30}[damage]] ^= 0x10
    (tmp_path / "a.lace").write_bytes(data)
    for stretch in [(0, None), (0.7, 0.81), (1.19, 2)]:
        with pytest.raises(LaceFileError, match=re.escape("damaged from 0.80 to 1.20 s")):
            decoded(*stretch)
    before, after = decoded(0, 0.8), decoded(1.2)
    assert (len(before), len(after)) == (19_200, 24_000)
    # The windows beside the damage lack their context on that side.
    np.testing.assert_array_equal(before[:9600], whole[:9600])
    np.testing.assert_array_equal(after[12_000:], whole[40_800:])
    assert np.linalg.norm(after - whole[28_800:]) < 0.2 * np.linalg.norm(after)

    for source in (tmp_path / "a.lace", Pipe(data)):
        (gap,) = decode_file(source, tmp_path / "rest.wav", codec, True, salvage=True)
        assert (gap.start, gap.end) == (0.8, 1.2)
        rest = soundfile.read(tmp_path / "rest.wav")[0]
        np.testing.assert_array_equal(rest, np.concatenate([before, np.zeros((9600, 2)), after]))


def test_a_recording_that_was_cut_off_is_recovered(pack, tmp_path, capsys):
    decoded, path = pack(codec := tiny_codec(window_seconds=0.4)), tmp_path / "a.lace"
    path.write_bytes(path.read_bytes()[: path.read_bytes().rindex(b"\xac\xe2B") + 9])
    assert len(decoded(0, 2)) == 48_000
    with pytest.raises(LaceFileError, match=r"after 2\.00 s: it is truncated.*--salvage"):
        decoded(1)
    codec.save_pretrained(tmp_path / "model")
    run(f"decode {path} {tmp_path}/rest.wav --salvage --model {tmp_path}/model".split())
    assert "a.lace is damaged after 2.00 s" in capsys.readouterr().err
    np.testing.assert_array_equal(soundfile.read(tmp_path / "rest.wav")[0], decoded(0, 2))


def test_a_damaged_header_is_an_error_that_salvage_repairs_in_full(pack, tmp_path):
    decoded, path = pack(codec := tiny_codec()), tmp_path / "a.lace"
    whole = decoded()
    path.write_bytes(bytes(30) + path.read_bytes()[30:])
    with pytest.raises(LaceFileError, match=r"damaged at 0\.00 s"):
        decoded()
    assert decode_file(path, tmp_path / "rest.wav", codec, salvage=True)[0][:2] == (0, 0)
    np.testing.assert_array_equal(soundfile.read(tmp_path / "rest.wav")[0], whole)


@pytest.mark.parametrize("request_", [{}, {"salvage": True}, {"start": 1}, {"start": 3}, {"end": 3, "salvage": True}])
@pytest.mark.parametrize("between", [0, -300, 70_000], ids=["nothing", "a cut", "junk"])
def test_joined_files_are_an_error_that_says_where_to_part_them(pack, tmp_path, request_, between):
    pack(codec := tiny_codec())
    data = (tmp_path / "a.lace").read_bytes()
    first = data[:between] if between < 0 else data + bytes(between)
    for source in (io.BytesIO(first + data), Pipe(first + data)):
        with pytest.raises(LaceFileError, match=f"joined.*`head -c {len(first)}`.*`tail -c \\+{len(first) + 1}`"):
            decode_file(source, tmp_path / "out.wav", codec, **request_)
    assert not (tmp_path / "out.wav").exists()


@pytest.mark.parametrize("flags", ["--start -1", "--start 1", "--start nan", "--start 0.5 --end 0.5", "--end nan"])
def test_an_empty_stretch_is_refused(wav, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    run(["encode", "speech.wav", "a.lace", "--num-quantizers", "1"])
    with pytest.raises(SystemExit, match="start"):
        run(["decode", "a.lace", "out.wav", *flags.split()])
    assert not (tmp_path / "out.wav").exists()
