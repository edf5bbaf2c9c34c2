"""What a model may sample, and how its ids become audio, whole or as they arrive."""

import queue
import textwrap
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lace_hf
from lace_hf import LaceLMProcessor
from lace_hf.codec.flat_ids import FlatIds
from tests.helpers.language_models import byte_tokenizer, tiny_lm
from tests.helpers.signals import speech
from tests.helpers.tiny_models import HOP, tiny_codec

EOS, OFFSET, SPEECH, VOICE = 257, 258, 390, 391
START = [OFFSET + 32 * layer for layer in range(4)]


@pytest.fixture(scope="module")
def processor():
    return LaceLMProcessor.from_codec(tiny_codec("mimi"), byte_tokenizer())


@pytest.fixture(scope="module")
def model(processor):
    return processor.resize_model(tiny_lm())


def allowed(processor, ids):
    scores = processor.logits_processor()(torch.tensor([ids]), torch.zeros(1, 400))
    return scores[0].isfinite().nonzero()[:, 0].tolist()


def test_a_code_for_each_layer_comes_first_and_then_any_flat_id_or_the_end(processor):
    for layer, first in enumerate(START):
        assert allowed(processor, [EOS, VOICE, *START, 5, SPEECH, *START[:layer]]) == list(range(first, first + 32))
    assert allowed(processor, [SPEECH, *START]) == [EOS, *range(OFFSET, SPEECH)]
    assert allowed(processor, [5, 6]) == allowed(processor, [SPEECH, *START, EOS, 5]) == [SPEECH]


@pytest.mark.parametrize("how", [{"do_sample": True, "top_k": 0}, {"do_sample": True, "top_k": 2}, {"num_beams": 2}])
def test_what_an_untrained_model_generates_is_valid(processor, model, how):
    prompt = processor(text=["A long one.", "Short."], voice_ids=[0, 32, 64, 96])
    made = model.generate(
        **prompt, logits_processor=[processor.logits_processor()], return_dict_in_generate=True, **how
    )
    new = made.sequences[:, prompt.input_ids.shape[1] :]
    assert new.shape[1] > 20
    for ids, audio, alone in zip(new, processor.batch_decode(made), processor.batch_decode(new), strict=True):
        tokens = lace_hf.unflatten_tokens(ids[ids != EOS] - OFFSET, 32, 4, 4)
        assert audio.equal(processor.codec.decode(**tokens).audio_values[0, 0])
        assert audio.equal(alone)


def test_a_model_that_was_not_resized_is_told_so(processor):
    with pytest.raises(ValueError, match="resize_model"):
        next(processor.stream(tiny_lm(), processor("a")))


def test_prompts_padding_and_stray_text_are_not_decoded(processor):
    said = [*START, OFFSET + 7, OFFSET + 130]
    expected = processor.decode(said)
    assert len(expected) == 4 * HOP
    for ids in [
        [EOS, EOS, VOICE, *START, 5, SPEECH, *said, EOS, EOS],
        [*said[:2], 9, *said[2:], EOS, *START],
    ]:
        assert processor.decode(ids).equal(expected)
    text = processor.tokenizer.decode([*said, EOS], skip_special_tokens=True)
    live = processor.live_decoder()
    torch.testing.assert_close(torch.cat([*map(live.push, textwrap.wrap(text, 9)), live.flush()]), expected)
    assert all(audio.equal(expected) for audio in [processor.decode(text), *processor.batch_decode([text, text])])
    assert processor.decode(text.replace("<", "<|").replace(">", "|>")).equal(expected)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ("", "may hide tokens"),
        ([5, SPEECH], "no speech"),
        ([SPEECH, 5, EOS], "no speech"),
        ([0, 32], "unflatten_tokens"),
    ],
)
def test_ids_that_make_no_speech_are_an_error(processor, ids, message):
    with pytest.raises(ValueError, match=message):
        processor.decode(ids)
    (decoder := processor.live_decoder()).push(ids)
    with pytest.raises(ValueError, match=message):
        decoder.flush()


def test_speech_that_was_cut_off_says_so(processor, model, caplog):
    processor.decode([SPEECH, *START, EOS])
    assert not caplog.text
    processor.decode([SPEECH, *START])
    list(processor.stream(model, processor("a"), suppress_tokens=[EOS]))
    assert caplog.text.count("was cut off") == 2


def test_a_long_stream_decodes_each_id_once(processor, monkeypatch):
    lengths, changes = [], FlatIds.changes
    monkeypatch.setattr(FlatIds, "changes", lambda layout, ids: lengths.append(len(ids)) or changes(layout, ids))
    list(map(processor.live_decoder().push, START * 20))
    assert max(lengths) == 5


def test_a_bad_start_is_quiet_and_leaves_the_rest_as_it_was(small):
    processor = LaceLMProcessor.from_codec(small, byte_tokenizer(), num_quantizers=4)
    ids = processor(audio=speech(), sampling_rate=24_000).input_ids[0, 2:]
    whole, piece = processor.decode(ids), processor.decode(ids[2:])
    assert whole[-12_000:].std().item() == pytest.approx(piece[-12_000:].std().item(), rel=0.05)
    wait = processor.tokenizer.convert_tokens_to_ids("<lace_wait_4>")
    assert processor.decode([wait] * 10).abs().max() < 0.01 * whole.abs().max()


@settings(max_examples=25)
@given(st.lists(st.integers(OFFSET - 3, VOICE).filter(lambda each: each != EOS), max_size=30), st.integers(1, 9))
def test_on_mimi_any_ids_in_any_pieces_give_the_audio_of_the_whole(processor, ids, size):
    ids, decoder = torch.tensor([VOICE, *START, SPEECH, START[1], *ids]), processor.live_decoder()
    audio = torch.cat([*map(decoder.push, ids.split(size)), decoder.flush()])
    torch.testing.assert_close(audio, processor.decode(ids), atol=1e-4, rtol=0)


def test_on_mimi_a_frame_is_heard_as_soon_as_it_is_complete(processor):
    decoder = processor.live_decoder()
    frames = [len(decoder.push(each)) // HOP for each in [*START, START[1], START[1], OFFSET + 130, START[0]]]
    assert (frames, len(decoder.flush())) == ([0, 0, 0, 1, 0, 1, 3, 0], HOP)


@pytest.mark.parametrize(("seconds", "frames"), [(None, 24), (0.08, 6)])
def test_elsewhere_the_audio_is_that_of_the_codecs_live_decoder(tiny, seconds, frames):
    processor, live = LaceLMProcessor.from_codec(tiny, byte_tokenizer()), tiny.live_decoder()
    streamer, codes = processor.streamer(seconds), lace_hf.expand_codes(tiny.encode(speech()[None, None]))
    for each in processor(audio=speech(), sampling_rate=24_000).input_ids[0]:
        streamer.put(each)
    streamer.end()
    chunks = [live.push(lace_hf.from_codes(chunk)) for chunk in codes.split(frames, -1)]
    assert torch.cat(list(streamer)).equal(torch.cat([*chunks, live.flush()]))


def test_generate_streams_a_spoken_prompt_and_its_continuation_once(processor, model):
    prompt, streamer = processor(audio=speech(2000), sampling_rate=24_000), processor.streamer()
    settings = {"logits_processor": [processor.logits_processor()], "max_new_tokens": 20, "min_new_tokens": 20}
    whole = processor.decode(model.generate(**prompt, **settings, streamer=streamer))
    begun = processor.decode(prompt.input_ids)[:-HOP]
    chunks = list(streamer)
    assert len(chunks) > 2
    torch.testing.assert_close(torch.cat(chunks), whole, atol=1e-4, rtol=0)
    torch.testing.assert_close(whole[: len(begun)], begun, atol=1e-4, rtol=0)
    torch.testing.assert_close(torch.cat(list(processor.stream(model, **prompt, **settings))), whole, atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="for each generation"):
        model.generate(**prompt, **settings, streamer=streamer)


def test_audio_comes_while_the_model_generates_and_leaving_the_loop_stops_it(processor, model):
    was_heard, steps = threading.Event(), []

    def wait_for_the_listener(ids, scores):
        steps.append(was_heard.wait(30) if len(steps) == 6 else None)
        return scores

    audio = processor.stream(model, **processor("a"), logits_processor=[wait_for_the_listener], min_new_tokens=100)
    assert len(next(audio)) == HOP
    threading.Timer(0.2, was_heard.set).start()
    audio.close()
    assert len(steps) <= 7
    assert False not in steps


def test_a_stream_fails_clearly_and_does_not_hang(processor, model):
    with pytest.raises(ValueError, match="one sequence, not 2"):
        list(processor.stream(model, **processor(["a", "b"])))
    with pytest.raises(queue.Empty):
        next(processor.streamer(timeout=0.01))
