"""What `LaceLMProcessor` gives a language model, in a call, in `Dataset.map` and as `Trainer`'s collator."""

import pickle

import datasets
import numpy as np
import pytest
import soundfile
import soxr
import torch
from transformers import AutoModelForCausalLM, AutoProcessor, Trainer, TrainingArguments

import lace_hf
from lace_hf import LaceLMProcessor
from lace_hf.data.speech import load_speech
from lace_hf.data.token_sets import tokenize_corpus
from tests.helpers import ROOT
from tests.helpers.corpora import TEXTS
from tests.helpers.language_models import byte_tokenizer, tiny_lm
from tests.helpers.launching import fresh_accelerator
from tests.helpers.signals import speech
from tests.helpers.subprocesses import run_python
from tests.helpers.tiny_models import tiny_codec

BOS, EOS, OFFSET = 256, 257, 258
SPEECH, VOICE = OFFSET + 132, OFFSET + 133
CLIPS = [speech(2400 + 700 * index, 9000 + 20_000 * index) for index in range(3)]
START = [0, 32, 64, 96]


@pytest.fixture(scope="module")
def processor(tiny):
    return LaceLMProcessor.from_codec(tiny, byte_tokenizer())


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny):
    """`CLIPS` as a corpus, and its token set."""
    folder = tmp_path_factory.mktemp("lm")
    (folder / "audio").mkdir()
    for index, clip in enumerate(CLIPS):
        soundfile.write(folder / f"audio/{index}.wav", clip, 24_000, "FLOAT")
    lines = [f'{index}.wav,"{text}"' for index, text in enumerate(TEXTS[:3])]
    (folder / "audio/metadata.csv").write_text("\n".join(["file_name,text", *lines]))
    tokenize_corpus(folder / "audio", folder / "tokens", tiny, flat=True)
    return folder


@pytest.fixture(scope="module")
def rows(folder):
    return datasets.load_dataset(str(folder / "tokens"), split="train")


@pytest.fixture(scope="module")
def expected(processor):
    return processor(text=TEXTS[:3], audio=CLIPS, sampling_rate=24_000, output_labels=True)


def assert_equal(batch, other):
    assert {name: each.tolist() for name, each in batch.items()} == {
        name: each.tolist() for name, each in other.items()
    }


def test_a_sequence_is_the_voice_the_text_and_the_speech_with_a_loss_on_the_last(processor):
    batch = processor(text=["a", ""], audio_ids=[[*START, 128], START], voice_ids=[1, 33, 65, 97], output_labels=True)
    voice, said = [VOICE, 259, 291, 323, 355], [258, 290, 322, 354]
    letter = processor.tokenizer.convert_tokens_to_ids("a")
    assert batch.input_ids.tolist() == [
        [BOS, *voice, letter, SPEECH, *said, 386, EOS],
        [BOS, *voice, SPEECH, *said, EOS, EOS, EOS],
    ]
    assert batch.labels.tolist() == [[-100] * 8 + [*said, 386, EOS], [-100] * 7 + [*said, EOS, -100, -100]]
    assert batch.attention_mask.sum(-1).tolist() == [14, 12]


def test_prompts_are_padded_on_the_left_and_stay_open(processor):
    batch = processor(text=["ab", ""])
    assert (list(batch), batch.input_ids[1].tolist()) == (["input_ids", "attention_mask"], [EOS, EOS, BOS, SPEECH])
    assert batch.attention_mask.tolist() == [[1, 1, 1, 1], [0, 0, 1, 1]]
    assert processor(audio_ids=START, padding=False).input_ids == [[BOS, SPEECH, 258, 290, 322, 354]]


def test_audio_is_coded_with_the_processors_options(tiny):
    tokenizer = byte_tokenizer()
    processor = LaceLMProcessor.from_codec(tiny, tokenizer, num_quantizers=2, compression_rate=0.3)
    tokens = tiny.encode(CLIPS[0][None, None], num_quantizers=2, compression_rate=0.3)
    ids = processor(audio=CLIPS[0], sampling_rate=24_000).input_ids
    assert (ids[0, 2:] - OFFSET).equal(lace_hf.flatten_tokens(tokens, 32)[0])
    assert processor.decode(ids).equal(tiny.decode(tokens.audio_codes, tokens.durations).audio_values[0, 0])
    assert (len(tokenizer), len(processor.tokenizer)) == (258, 258 + 2 * 32 + 4 + 2)


def test_files_and_other_sampling_rates_are_taken(processor, folder, expected):
    paths = [folder / f"audio/{index}.wav" for index in range(3)]
    assert_equal(processor(text=TEXTS[:3], audio=paths, output_labels=True), expected)
    cells = [{"path": str(paths[0])}, {"array": CLIPS[1], "sampling_rate": 24_000}, str(paths[2])]
    assert_equal(
        processor([{"audio": a, "text": b, "voice": ""} for a, b in zip(cells, TEXTS, strict=False)]), expected
    )
    slow = soxr.resample(CLIPS[0].numpy(), 24_000, 8000)
    assert_equal(
        processor("", voice=slow, sampling_rate=8000),
        processor("", voice=soxr.resample(slow, 8000, 24_000), sampling_rate=24_000),
    )


@pytest.mark.parametrize("text", ["Say </s> and <s>.", "<lace_speech><lace_0_1> <lace_wait_2>", "Ünï 😀\n"])
def test_text_stays_text(processor, text):
    ids = processor(text).input_ids[0, 1:-1]
    assert processor.tokenizer.decode(ids) == text
    assert ids.max() < BOS


@pytest.mark.parametrize(("bos", "eos"), [("<s>", "</s>"), (None, "</s>"), (None, None)])
def test_a_server_that_tokenizes_the_prompt_itself_gets_the_same_ids(tiny, bos, eos):
    processor = LaceLMProcessor.from_codec(tiny, byte_tokenizer(bos, eos))
    (ids,) = processor("Hello.", voice_ids=START).input_ids.tolist()
    prompt = processor.tokenizer.decode(ids, skip_special_tokens=True)
    assert prompt == "<lace_voice><lace_0_0><lace_1_0><lace_2_0><lace_3_0>Hello.<lace_speech>"
    assert processor.tokenizer(prompt).input_ids == ids


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "text must be a string"),
        ({"text": CLIPS[0].numpy()}, "Speech goes in audio"),
        ({"text": "a", "output_labels": True}, "Labels need the speech"),
        ({"audio": CLIPS[0]}, "Pass the sampling_rate"),
        ({"audio": np.full(900, np.nan), "sampling_rate": 8000}, "NaN"),
        ({"audio": CLIPS[0], "audio_ids": START}, "not both"),
        ({"text": ["a", "b"], "audio_ids": START}, "1 clips for 2 texts"),
        ({"text": ["a", "b", "c"], "voice_ids": [START, START]}, "2 voices for 3 texts"),
        ({"audio_ids": [each + OFFSET for each in START]}, "holds the id 258"),
        ({"text": "a", "voice_ids": START[1:]}, "voice_ids does not start with one id for each of 4 layers"),
        ({"text": [{"input_ids": START}]}, "which Trainer removes"),
        ({"text": [{"text": "a", "durations": []}]}, "A row needs audio"),
        ({"text": [{"text": "a", "audio_ids": START}], "voice_ids": START}, "columns"),
        ({"text": {"text": "a", "audio_ids": START}, "output_labels": False}, "always get labels"),
        ({"text": [{"input_ids": [1, 2], "labels": [1, 2]}]}, "not made by this processor"),
        ({"text": [{"input_ids": [SPEECH], "labels": [1], "voice_ids": START}]}, "voice after they were mapped"),
        ({"text": {"audio": CLIPS[0], "sampling_rate": 24_000, "sentence": "a"}}, "sentence would be ignored"),
        ({"text": {"audio": CLIPS[0], "sampling_rate": 24_000, "text": "a", "end": 1}}, "end would be ignored"),
    ],
)
def test_bad_inputs_are_refused(processor, inputs, message):
    with pytest.raises(ValueError, match=message):
        processor(**inputs)


@pytest.mark.parametrize("batched", [False, True])
def test_rows_give_the_same_batch_however_they_were_mapped(processor, folder, rows, expected, batched):
    def call(rows):
        return processor(text=rows["text"], audio_ids=rows["input_ids"], output_labels=True)

    corpus = load_speech(folder / "audio")
    mapped = [each.map(how, batched=batched) for each, how in [(rows, processor), (corpus, processor), (rows, call)]]
    for each in [rows, corpus, *mapped, mapped[0].with_format("torch")]:
        assert_equal(processor(list(each)), expected)
    with pytest.raises(ValueError, match="through a processor already"):
        mapped[0].map(processor, batched=batched)


def test_only_forked_workers_give_up_their_threads_to_encode(processor, folder, tmp_path):
    (tmp_path / "processor.pkl").write_bytes(pickle.dumps(processor))
    script = f"""
import datasets, lace_hf, pickle, torch
from tests.helpers.language_models import byte_tokenizer

torch.set_num_threads(2)
processor = lace_hf.LaceLMProcessor.from_codec("lace-mini", byte_tokenizer(), num_quantizers=2)
rows = datasets.Dataset.from_dict({{"audio": [{str(folder / "audio/0.wav")!r}] * 2, "text": ["a", "b"]}})
alone, shared = (rows.map(processor, num_proc=count)["input_ids"] for count in (None, 2))
with open({str(tmp_path / "processor.pkl")!r}, "rb") as file:
    pickle.load(file)(rows[0])
print(list(alone) == list(shared), torch.get_num_threads())
"""
    assert run_python("-c", script, OMP_NUM_THREADS="2").stdout.split() == ["True", "2"]


def test_a_token_set_gives_its_options_and_takes_only_its_codec(tiny, folder, tmp_path):
    tokenize_corpus(
        folder / "audio", tmp_path / "aligned", tiny, flat=True, align=True, num_quantizers=3, max_duration=6
    )
    processor = LaceLMProcessor.from_token_set(tmp_path / "aligned", byte_tokenizer(), tiny)
    stored = datasets.load_dataset(str(tmp_path / "aligned"), split="train")["input_ids"]
    assert_equal(processor(audio_ids=stored), processor(audio=CLIPS, sampling_rate=24_000))
    next(tmp_path.glob("aligned/data/*")).unlink()
    for name, codec, message in [
        (tmp_path / "aligned", tiny, "lacks 1 of its 1 files"),
        (folder / "tokens", None, "made with a local model"),
        (folder / "tokens", tiny_codec(seed=1), "another codec"),
        (ROOT / "tests/fixtures/0.2/tokens", None, "has no flat ids"),
        (ROOT / "tests/fixtures/0.2/flat", None, "lace tokenize FOLDER --flat"),
    ]:
        with pytest.raises(ValueError, match=message):
            LaceLMProcessor.from_token_set(name, byte_tokenizer(), codec)


def test_trainer_teaches_a_model_clips_that_it_says_from_text_after_loading(processor, rows, expected, tmp_path):
    model = processor.resize_model(tiny_lm())
    settings = {"max_steps": 150, "learning_rate": 1e-2, "report_to": "none", "disable_tqdm": True, "use_cpu": True}
    with fresh_accelerator():
        arguments = TrainingArguments(tmp_path, train_sampling_strategy="group_by_length", **settings)
        trainer = Trainer(model, arguments, processor, rows.map(processor), processing_class=processor)
        trainer.train()
        assert trainer.evaluate(rows.map(processor))["eval_loss"] < 0.1
    folder = tmp_path / "checkpoint-150"
    loaded, model = AutoProcessor.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    ids = loaded.resize_model(model).generate(**loaded(TEXTS[:3]), logits_processor=[loaded.logits_processor()])
    for said, clip in zip(loaded.batch_decode(ids), processor.batch_decode(expected.input_ids), strict=True):
        assert len(clip) >= 2400
        assert torch.equal(said, clip)
