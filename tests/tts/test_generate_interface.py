"""`generate` takes what it takes elsewhere in transformers, for text of any length, and speech streams."""

import io
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import (
    GenerationConfig,
    MaxLengthCriteria,
    RepetitionPenaltyLogitsProcessor,
    SuppressTokensLogitsProcessor,
    pipeline,
)

import lace_hf
from lace_hf.cli.main import run
from lace_hf.tts import speaker
from lace_hf.tts.loop import History
from lace_hf.tts.sampling import generation_config_for
from tests.helpers.signals import speech
from tests.helpers.tiny_models import HOP, SMALL_MODEL, biased, tiny_tts
from tests.helpers.tts_inputs import collate, prompt


class Recorder:
    def __init__(self):
        self.values, self.ends = [], 0

    def put(self, value):
        self.values.append(value)

    def end(self):
        self.ends += 1


@pytest.fixture(scope="module")
def endless(tts):
    """It never ends by itself, and each segment lasts 3 frames, or 0.04 s."""
    model = biased(tts, end=-30)
    model.duration_head.bias.data[2] += 30
    return model


@pytest.fixture(scope="module")
def tracking():
    return tiny_tts(**SMALL_MODEL, max_phonemes=30)


@pytest.fixture
def parts(monkeypatch):
    """The ids and the reference of each part that is said."""
    seen, generate_steps = [], speaker.generate_steps

    def recording(model, request, ids, mask, reference, limit):
        seen.append(SimpleNamespace(ids=ids[0], reference=reference))
        return generate_steps(model, request, ids, mask, reference, limit)

    monkeypatch.setattr(speaker, "generate_steps", recording)
    return seen


def segments(output):
    return output.durations[:, 0].count_nonzero(-1).tolist()


def test_a_passed_config_changes_only_what_it_sets(tts):
    model = biased(tts)
    model.generation_config = generation_config_for(temperature=0.5, protect_timing=True, top_p=0.7)
    sampling = model.sampling(GenerationConfig(do_sample=True, top_p=0.3, top_k=5), top_k=7)
    assert (sampling.temperature, sampling.protect_timing, sampling.top_p, sampling.top_k) == (0.5, True, 0.3, 7)


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ({"max_length": 17}, 7),
        ({"generation_config": GenerationConfig(max_length=17)}, 7),
        ({"max_length": 17, "max_new_tokens": 9}, 9),
    ],
)
def test_max_length_counts_the_text_too(endless, settings, count):
    output = endless.generate(**prompt(10), **settings)
    assert (segments(output), output.stop_reasons) == ([count], ["length"])


def test_each_text_gets_its_return_sequences_in_a_row(endless):
    output = endless.generate(**collate([prompt(2, 3), prompt(9, 5)]), num_return_sequences=3, seed=0)
    first, second = segments(output)[::3]
    assert segments(output) == [first] * 3 + [second] * 3
    assert first < second
    assert len({str(codes.tolist()) for codes in output.audio_codes}) == 6


def test_logits_processors_shape_every_layers_codes(endless, tts):
    only_5 = SuppressTokensLogitsProcessor([code for code in range(32) if code != 5])
    for protect_timing in (False, True):
        output = endless.generate(
            **prompt(), logits_processor=[only_5], protect_timing=protect_timing, max_new_tokens=9
        )
        assert output.audio_codes.unique().tolist() == [5]
    looping, inputs = biased(tts, 13, end=-30), prompt() | {"do_sample": False, "max_new_tokens": 9}
    penalised = looping.generate(**inputs, logits_processor=[RepetitionPenaltyLogitsProcessor(1e6)])
    assert (penalised.audio_codes[..., 0] == 13).all()
    assert (penalised.audio_codes[..., 1] != 13).all()


def test_the_caller_may_change_in_place_or_train_on_all_that_it_gets(any_tts):
    streamer, inputs = Recorder(), prompt() | {"max_new_tokens": 6, "seed": 0}
    output = any_tts.generate(
        **inputs,
        logits_processor=[lambda ids, scores: scores.index_fill_(-1, torch.tensor([5]), 1e4)],
        streamer=streamer,
    )
    assert output.audio_codes.unique().tolist() == [5]
    given = [*streamer.values, *output.audio, *filter(torch.is_tensor, output.values())]
    assert not any(tensor.is_inference() for tensor in given)


def test_a_stopping_criterion_ends_only_its_item_and_the_layers_finish(endless):
    def first_after_5(ids, scores):
        return torch.tensor([ids.shape[1] == 10 + 5, False])

    inputs = collate([prompt(10), prompt(10)]) | {"do_sample": False}
    output = endless.generate(**inputs, stopping_criteria=[first_after_5, MaxLengthCriteria(10 + 12)])
    assert (segments(output), output.stop_reasons) == ([5, 12], ["stopped", "stopped"])
    assert torch.equal(output.audio_codes[0, 0, :5], endless.generate(**inputs).audio_codes[0, 0, :5])
    assert output.audio_codes.max() < 32


@pytest.mark.parametrize("layers", [1, 4])
def test_a_streamer_gets_the_text_and_then_each_whole_segment(layers):
    streamer, inputs = Recorder(), collate([prompt(2, 3, layers=layers), prompt(4, 3, layers=layers)])
    output = biased(tiny_tts(layers), end=-30).generate(**inputs, streamer=streamer, seed=0)
    ids, *rest = streamer.values
    assert torch.equal(ids, inputs["input_ids"])
    assert torch.equal(torch.stack(rest, -1), torch.cat([output.audio_codes, output.durations[:, :1]], 1))
    assert streamer.ends == 1


@given(st.text("ab .,", max_size=120).map(lambda text: " ".join(text.split())), st.integers(5, 40))
def test_parts_fit_and_lose_only_spaces(symbols, longest):
    found = [symbols[part] for part in speaker.split_symbols(symbols, longest)]
    assert all(0 < len(part) <= longest for part in found)
    assert "".join(found).replace(" ", "") == symbols.replace(" ", "")


def test_parts_end_after_sentences_then_clauses_then_words():
    text = "One. Two. Three four, five six seven eight nine ten"
    found = [text[part] for part in speaker.split_symbols(text, 20)]
    assert found == ["One. Two.", "Three four,", "five six seven", "eight nine ten"]


def test_the_pipeline_says_all_of_a_long_text_in_one_voice(tracking, parts, tmp_path):
    tracking.save_pretrained(tmp_path)
    text, tokenizer = "This is one of many sentences. " * 4, tracking.config.processor().tokenizer
    assert len(pipeline("text-to-speech", model=str(tmp_path), device="cpu")(text)["audio"]) > 0
    assert " ".join(tokenizer.decode(part.ids) for part in parts) == "".join(tokenizer.tokenize(text))
    assert [part.reference is None for part in parts] == [True] + [False] * (len(parts) - 1)


def test_a_long_text_shares_a_batch_and_keeps_a_limit(tracking):
    inputs = tracking.config.processor()(["Hi.", "This is one of many sentences. " * 4])
    output = tracking.generate(**inputs, seed=0)
    assert output.stop_reasons == ["end", "end"]
    assert [len(audio) for audio in output.audio] == (HOP * output.durations[:, 0].sum(-1)).tolist()
    limit = segments(output)[1] // 2
    cut = tracking.generate(**inputs, seed=0, max_new_tokens=limit)
    assert (segments(cut)[1], cut.stop_reasons) == (limit, ["end", "length"])


@pytest.mark.parametrize("voice", [None, speech(100_000).numpy()])
def test_speak_keeps_one_voice(endless, voice, parts):
    assert [part.text for part in lace_hf.speak(endless, "One. Two. Three.", voice)] == ["One.", "Two.", "Three."]
    assert parts[1].reference is parts[2].reference is not None
    assert parts[0].reference is (None if voice is None else parts[1].reference)
    assert parts[1].reference[1].sum() <= 225


def test_a_short_first_sentence_gives_way_to_a_longer_reference(endless, parts):
    """Speech is cut off after a second and 0.02 s for each symbol, so the third sentence is the first of 1.5 s."""
    text = "Go on now. Go. This sentence is a good deal longer. And this sentence is even longer than that one. Go."
    lengths = [len(part.audio) / HOP - 18.75 for part in lace_hf.speak(endless, text, max_seconds_per_phoneme=0.02)]
    assert [int(part.reference[1].sum()) for part in parts[1:]] == [lengths[index] for index in (0, 0, 2, 2)]


def test_a_heading_gets_a_longer_pause_than_a_sentence(endless):
    spoken = lace_hf.speak(endless, "A heading\nOne sentence. Another.", max_new_tokens=5)
    assert [len(part.audio) / 24_000 for part in spoken] == pytest.approx([0.2 + 0.6, 0.2 + 0.25, 0.2])


def test_a_stream_starts_long_before_its_sentence_ends_and_has_the_same_speech(endless, monkeypatch):
    text, steps, append = "This sentence goes on and on. It ends.", [], History.append
    whole = list(lace_hf.speak(endless, text, seed=0))
    monkeypatch.setattr(History, "append", lambda *inputs: steps.append(1) or append(*inputs))
    pieces = [(len(steps), piece) for piece in lace_hf.speak(endless, text, seed=0, stream=True)]
    assert pieces[0][0] < 20 < len(whole[0].audio) / (3 * HOP) / 5
    assert len(pieces[0][1].audio) > 0
    assert [piece.stop_reason for _, piece in pieces if piece.stop_reason] == ["length", "length"]
    streamed, expected = np.concatenate([piece.audio for _, piece in pieces]), np.concatenate([p.audio for p in whole])
    assert streamed.shape == expected.shape
    loudness = [np.std(audio[: len(audio) // 2400 * 2400].reshape(-1, 2400), 1) for audio in (streamed, expected)]
    assert np.corrcoef(loudness)[0, 1] > 0.9


def test_the_command_writes_to_a_pipe_while_it_generates(endless, tmp_path, monkeypatch):
    endless.save_pretrained(tmp_path)
    pipe, sizes, append = io.BytesIO(), [], History.append
    monkeypatch.setattr(History, "append", lambda *inputs: sizes.append(pipe.tell()) or append(*inputs))
    monkeypatch.setattr("lace_hf.cli.flags._StandardOutput.write", lambda self, data: pipe.write(data))
    monkeypatch.setattr("sys.stdout.isatty", lambda: False)
    run(["speak", "This sentence goes on and on.", "-", "--model", str(tmp_path)])
    assert sizes[20] > 4000
    assert len(sizes) > 100
    assert len(soundfile.read(io.BytesIO(pipe.getvalue()))[0]) == (len(sizes) - 3) * 3 * HOP
