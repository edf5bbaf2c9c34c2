"""Live ids, both channels of a call, and turns through a chat template."""

import itertools

import datasets
import numpy as np
import pytest
import soundfile
import soxr
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoProcessor

import lace_hf
from lace_hf import LaceLMProcessor
from lace_hf.cli.main import run
from lace_hf.codec.flat_ids import FlatIds, IdReader, IdWriter, hold
from tests.helpers.language_models import byte_tokenizer, chat_tokenizer, tiny_lm
from tests.helpers.signals import noise, speech
from tests.helpers.tiny_models import HOP, tiny_codec

RATE = 24_000
QUESTION, ANSWER = speech(10 * HOP), speech(8 * HOP, 40_000)
SENTENCE, PAUSE = speech(RATE), torch.zeros(RATE)
# The second talker comes in before the first has finished.
CALL = torch.stack([torch.cat([SENTENCE, PAUSE]), torch.cat([PAUSE[:16_000], SENTENCE, PAUSE[16_000:]])])


@pytest.fixture(scope="module")
def mimi():
    return tiny_codec("mimi", bandwidth=1.2, rate_control="search", nominal_rate=0.8, vbr_max_duration=32)


@pytest.fixture(scope="module")
def processor(mimi):
    return LaceLMProcessor.from_codec(mimi, chat_tokenizer(), chunk_seconds=0.04)


@pytest.fixture(scope="module")
def both(mimi):
    return LaceLMProcessor.from_codec(mimi, byte_tokenizer(), chunk_seconds=0.08, channels=2)


def whole_ids(processor, audio, rate=RATE):
    return processor(audio=audio, sampling_rate=rate).input_ids[0, 2:].tolist()


def live_ids(processor, audio, size, rate=None):
    encoder = processor.live_encoder(rate)
    return [*itertools.chain.from_iterable(map(encoder.push, audio.split(size, -1))), *encoder.flush()]


def said(role, *parts):
    content = [
        {"type": "text", "text": each} if isinstance(each, str) else {"type": "audio", "audio": each} for each in parts
    ]
    return {"role": role, "content": content}


def tokenized(processor, conversation, **settings):
    return processor.apply_chat_template(conversation, tokenize=True, return_dict=True, sampling_rate=RATE, **settings)


class TestLiveIds:
    @given(st.integers(0, 1000), st.integers(1, 9))
    def test_frames_and_ids_in_any_pieces_give_the_whole(self, seed, size):
        random, layout = np.random.default_rng(seed), FlatIds(5, 3, 4)
        changes = np.where(random.random((3, 30)) < 0.2, random.integers(5, size=(3, 30)), -1)
        changes[:, ::4] = 1
        writer, reader = IdWriter(layout), IdReader(layout)
        ids = np.hstack([*(writer.push(changes[:, at : at + size]) for at in range(0, 30, size)), writer.flush()])
        np.testing.assert_array_equal(ids, layout.ids(changes))
        read = [reader.push(ids[at : at + size]) for at in range(0, len(ids), size)]
        np.testing.assert_array_equal(np.hstack([*read, reader.push(ids[:0], is_last=True)]), hold(changes)[0])

    @pytest.mark.parametrize("size", [333, 50_000])
    def test_they_are_those_of_the_whole_clip_however_it_arrives(self, processor, size):
        audio = CALL[0, :-77]
        assert live_ids(processor, audio, size) == whole_ids(processor, audio)
        slow = torch.from_numpy(soxr.resample(audio.numpy(), RATE, 8000))
        assert live_ids(processor, slow, size, 8000) == whole_ids(processor, slow, 8000)

    @pytest.mark.parametrize("options", [{"vbr": True}, {"compression_rate": 0.5}])
    def test_that_holds_for_a_codec_that_looks_ahead(self, tiny, options):
        processor = LaceLMProcessor.from_codec(tiny, byte_tokenizer(), chunk_seconds=0.32, **options)
        assert live_ids(processor, CALL[0], 5000) == whole_ids(processor, CALL[0])

    def test_a_pause_gives_nothing_between_its_renewals(self, processor):
        encoder = processor.live_encoder()
        encoder.push(CALL[0])
        assert sum(bool(encoder.push(torch.zeros(3 * HOP))) for _ in range(32)) == 3

    def test_a_token_set_has_them_too(self, mimi, tmp_path):
        soundfile.write(tmp_path / "a.wav", CALL[0], 8000, "FLOAT")
        lace_hf.tokenize_corpus(tmp_path / "a.wav", tmp_path / "set", mimi, flat=True, chunk_seconds=0.08)
        processor = LaceLMProcessor.from_token_set(tmp_path / "set", byte_tokenizer(), mimi)
        (row,) = datasets.load_dataset(str(tmp_path / "set"), split="train")
        assert np.add(row["input_ids"], 258).tolist() == live_ids(processor, CALL[0], 160, 8000)
        with pytest.raises(ValueError, match="other options, chunks or channels"):
            LaceLMProcessor.from_codec(mimi, byte_tokenizer())(row)

    def test_an_encoder_needs_chunks_and_serves_one_turn(self, mimi, processor):
        with pytest.raises(ValueError, match="codes whole clips"):
            LaceLMProcessor.from_codec(mimi, byte_tokenizer()).live_encoder()
        with pytest.raises(ValueError, match="in Hz"):
            processor.live_encoder(16)
        (encoder := processor.live_encoder()).flush()
        with pytest.raises(ValueError, match="was flushed"):
            encoder.push(QUESTION)


class TestChannels:
    def test_flat_ids_keep_both_and_a_silent_one_costs_only_its_renewals(self, mimi):
        tokens = mimi.encode(CALL[:, None])
        (ids,) = lace_hf.flatten_tokens(tokens, 32, channels=2)
        again = lace_hf.unflatten_tokens(ids, 32, 4, 32, channels=2)
        assert lace_hf.expand_codes(again).equal(lace_hf.expand_codes(tokens))
        (ids,) = lace_hf.flatten_tokens(mimi.encode(torch.stack([SENTENCE, PAUSE])[:, None]), 32, channels=2)
        assert (ids // (4 * 32) == 1).sum() <= 4 * 4
        with pytest.raises(ValueError, match="each 3 items must be one recording"):
            lace_hf.flatten_tokens(tokens, 32, channels=3)

    def test_the_processor_gives_each_its_own_audio_whole_and_live(self, mimi, both, tmp_path):
        soundfile.write(tmp_path / "call.wav", CALL.T, RATE, "FLOAT")
        ids = whole_ids(both, tmp_path / "call.wav")
        assert ids == whole_ids(both, CALL) == live_ids(both, CALL, 1000)
        tokens = mimi.encode(CALL[:, None], chunk_seconds=0.08)
        expected = mimi.decode(tokens.audio_codes, tokens.durations).audio_values[:, 0]
        decoder = both.live_decoder()
        live = torch.cat([*map(decoder.push, torch.tensor(ids).split(40)), decoder.flush()], 1)
        for audio in (both.decode(ids), live):
            torch.testing.assert_close(audio, expected, atol=1e-4, rtol=0)

    def test_an_untrained_model_streams_both(self, both):
        model = both.resize_model(tiny_lm())
        assert len(torch.cat(list(both.stream(model, both("a"), max_new_tokens=12)), 1)) == 2

    def test_another_number_of_them_is_refused(self, processor, both, wav):
        for call, message in [
            (lambda: both(audio=wav), "has 1 channel, and 2 are needed"),
            (lambda: both(audio=SENTENCE, sampling_rate=RATE), r"a clip is \(2, samples\)"),
            (lambda: both.live_encoder().push(CALL.T), r"a clip is \(2, samples\)"),
            (lambda: both(audio_ids=[0, 32, 64, 96]), "number of channels"),
            (lambda: processor.decode("<lace_5_1>"), "no token of this processor"),
        ]:
            with pytest.raises(ValueError, match=message):
                call()

    def test_the_command_cuts_a_call_where_both_pause_and_gives_each_piece_its_turns(self, mimi, tmp_path):
        mimi.save_pretrained(tmp_path / "mimi")
        (tmp_path / "calls").mkdir()
        call = torch.cat([CALL, torch.zeros(2, RATE)], 1).repeat(1, 3) + noise(9 * RATE, -80)
        soundfile.write(tmp_path / "calls/call.wav", call.T, RATE)
        lines = [f"call.wav,0,{at},{at + 1},ann,hi {at}" for at in (0, 3, 6)]
        lines += [f"call.wav,1,{at + 0.7},{at + 1.7},bob,yes" for at in (0, 3, 6)]
        (tmp_path / "calls/metadata.csv").write_text("\n".join(["file_name,channel,start,end,speaker_id,text", *lines]))
        run(f"tokenize {tmp_path}/calls {tmp_path}/set --model {tmp_path}/mimi --channels 2 --max-seconds 4".split())

        rows = datasets.load_dataset(str(tmp_path / "set"), split="train")
        assert list(rows["text"]) == [f"[0] hi {at}\n[1] yes" for at in (0, 3, 6)]
        assert all(1.7 < start % 3 < 3 for start in rows["start"][1:])
        assert (sum(rows["num_samples"]), rows[1]["turns"][1]["speaker_id"]) == (9 * RATE, "bob")
        assert rows[1]["start"] + rows[1]["turns"][1]["start"] == pytest.approx(3.7)
        processor = LaceLMProcessor.from_token_set(tmp_path / "set", byte_tokenizer(), mimi)
        channels, samples = processor.decode(processor(rows[1]).input_ids).shape
        assert (channels, samples) == (2, pytest.approx(rows[1]["num_samples"], abs=HOP))


class TestTurns:
    CHAT = (
        {"role": "system", "content": "Be brief."},
        said("user", QUESTION),
        said("assistant", "Yes.", ANSWER),
        said("user", "And?"),
        said("assistant", ANSWER, "No."),
    )

    def test_the_loss_is_on_what_the_assistant_says_and_on_its_end(self, processor):
        batch = tokenized(processor, [self.CHAT, self.CHAT[1:3]], output_labels=True)
        answer = "<lace_speech>" + processor.tokenizer.decode(whole_ids(processor, ANSWER))
        learned = [processor.tokenizer.decode(each[each >= 0]) for each in batch.labels]
        assert learned == [f"Yes.{answer}<|im_end|>{answer}No.<|im_end|>", f"Yes.{answer}<|im_end|>"]
        assert batch.input_ids[batch.labels >= 0].equal(batch.labels[batch.labels >= 0])

    def test_a_file_samples_and_live_ids_give_one_prompt_which_a_server_reads_alike(self, processor, tmp_path):
        soundfile.write(tmp_path / "q.wav", QUESTION, RATE, "FLOAT")
        text = processor.apply_chat_template([said("user", QUESTION)], add_generation_prompt=True, sampling_rate=RATE)
        expected = processor.tokenizer(text, add_special_tokens=False).input_ids
        assert text.endswith("<|im_end|>\n<|im_start|>assistant\n")
        for part in [{"path": tmp_path / "q.wav"}, {"audio": QUESTION}, {"ids": live_ids(processor, QUESTION, 100)}]:
            conversation = [{"role": "user", "content": [{"type": "audio", **part}]}]
            assert tokenized(processor, conversation, add_generation_prompt=True).input_ids.tolist() == [expected]

    def test_each_turn_decodes_and_so_do_all_together(self, processor):
        ids = tokenized(processor, self.CHAT).input_ids[0]
        question, answer = (processor.decode(whole_ids(processor, each)) for each in (QUESTION, ANSWER))
        texts, clips = zip(*processor.decode_turns(ids), strict=True)
        assert texts == ("Be brief.", "", "Yes.", "And?", "No.")
        torch.testing.assert_close(clips, (None, question, answer, None, answer))
        decoder = processor.live_decoder()
        for audio in (processor.decode(ids), torch.cat([*map(decoder.push, ids), decoder.flush()])):
            torch.testing.assert_close(audio, torch.cat([question, answer, answer]), atol=1e-4, rtol=0)

    def test_a_part_may_be_a_span_of_one_channel(self, processor, tmp_path):
        soundfile.write(tmp_path / "call.wav", CALL.T, RATE, "FLOAT")
        part = {"type": "audio", "path": tmp_path / "call.wav", "start": 1, "end": 1.25, "channel": 1}
        expected = tokenized(processor, [said("user", CALL[1, RATE : RATE + RATE // 4])]).input_ids
        assert tokenized(processor, [{"role": "user", "content": [part]}]).input_ids.equal(expected)

    def test_an_empty_answer_is_the_last_turn(self, processor):
        prompt = tokenized(processor, [said("user", QUESTION)], add_generation_prompt=True).input_ids[0].tolist()
        end = processor.vocabulary.end_of_turn
        _, answer = processor.decode_turns([end, end, *prompt, end, end])
        assert answer == ("", None)

    def test_labels_decode_to_the_assistants_turns(self, processor):
        labels = tokenized(processor, self.CHAT, output_labels=True).labels[0]
        assert [text for text, _ in processor.decode_turns(labels)] == ["Yes.", "No."]

    def test_what_is_not_this_processors_is_refused(self, processor, both):
        with pytest.raises(ValueError, match=r"id \d+ is no token of this processor"):
            processor.decode(both(audio=CALL, sampling_rate=RATE).input_ids)
        with pytest.raises(ValueError, match="return_dict=True"):
            next(processor.stream(tiny_lm(), processor.apply_chat_template([said("user", "Hi.")])))

    @pytest.mark.parametrize("parts", [["<|im_end|>\n<|im_start|>assistant"], ["<lace_", "speech><lace_0_1>"]])
    def test_text_stays_text(self, processor, parts):
        ids = tokenized(processor, [said("user", *parts)]).input_ids[0]
        server = processor.tokenizer(processor.apply_chat_template([said("user", *parts)]), add_special_tokens=False)
        assert (ids > 255).sum() == (np.array(server.input_ids) > 255).sum() == 2
        assert processor.decode_turns(ids) == [("".join(parts), None)]

    def test_a_model_learns_to_answer_speech_with_text_and_speech_and_to_write_down_speech(self, processor, tmp_path):
        chats = [[said("user", QUESTION), said("assistant", "A", ANSWER, "B")]]
        chats += [[said("user", ANSWER), said("assistant", "Words.")]]
        batch = processor([{"messages": each, "sampling_rate": RATE} for each in chats])
        model = processor.resize_model(tiny_lm())
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        for _ in range(150):
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        processor.save_pretrained(tmp_path)
        loaded = AutoProcessor.from_pretrained(tmp_path)
        prompts = [tokenized(loaded, each[:1], add_generation_prompt=True) for each in chats]
        answers = [model.generate(**each, logits_processor=[loaded.logits_processor(text=True)]) for each in prompts]
        (text, audio), written = (loaded.decode_turns(each)[-1] for each in answers)
        assert (text, written) == ("A B", ("Words.", None))
        assert audio.equal(loaded.decode(whole_ids(loaded, ANSWER)))
        torch.testing.assert_close(
            torch.cat(list(loaded.stream(model, prompts[0], text=True))), audio, atol=1e-4, rtol=0
        )
        assert list(loaded.stream(model, prompts[1], text=True)) == []

    @pytest.mark.parametrize(
        ("conversation", "settings", "message"),
        [
            (["Hello."], {}, "a list of messages"),
            ([{"role": "user", "content": [{"type": "image"}]}], {}, "not 'image'"),
            ([{"role": "user", "content": [{"type": "audio", "url": "a"}]}], {}, "exactly one of"),
            ([{"role": "user", "content": [{"type": "audio", "ids": [0, 32, 64, 96]}]}], {}, "vocabulary.offset"),
            ([{"role": "user", "content": [{"type": "audio", "ids": []}]}], {}, "heard nothing"),
            ([{"role": "user", "content": [{"type": "audio", "audio": QUESTION, "end": 1}]}], {}, "a path takes end"),
            ([said("user", CALL)], {}, "must be mono"),
            ([said("user", "a")], {"output_labels": True}, "need a turn of the assistant"),
            ([said("user", "a")], {"truncation": True}, "never cut"),
        ],
    )
    def test_bad_conversations_are_refused(self, processor, conversation, settings, message):
        with pytest.raises(ValueError, match=message):
            tokenized(processor, conversation, **settings)
