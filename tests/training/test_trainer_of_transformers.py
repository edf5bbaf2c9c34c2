"""transformers' `Trainer` on the TTS model, with `LaceTTSCollator`."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import lace_hf
from lace_hf.data.token_sets import read_tokens
from tests.helpers.launching import fresh_accelerator
from tests.helpers.tiny_models import SMALL_MODEL, tiny_tts


@pytest.fixture(autouse=True)
def _accelerator():
    with fresh_accelerator():
        yield


@pytest.fixture(scope="module")
def rows(corpus):
    """Two speakers with two clips each."""
    return read_tokens(corpus / "tokens")[0].filter(lambda row: row["text"])


def trainer_for(model, collator, rows, folder, **settings):
    sizes = {"per_device_train_batch_size": 3, "per_device_eval_batch_size": 3, "max_steps": 8, "save_steps": 4}
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True, "remove_unused_columns": False}
    arguments = TrainingArguments(folder, **{"learning_rate": 3e-3} | sizes | quiet | settings)
    return Trainer(model, arguments, collator, rows, rows)


@pytest.mark.parametrize("options", [{}, SMALL_MODEL], ids=["paper", "small"])
def test_it_trains_evaluates_predicts_and_resumes(options, rows, tmp_path):
    def new(folder):
        model = tiny_tts(**options)
        collator = lace_hf.LaceTTSCollator(model, rows)
        return trainer_for(model, collator, rows, tmp_path / folder, gradient_checkpointing=True)

    before = new("before").evaluate()["eval_loss"]
    whole = new("whole")
    whole.train()
    assert whole.evaluate()["eval_loss"] < 0.9 * before
    predicted = whole.predict(rows)
    assert predicted.predictions[0].shape == (4, max(rows["num_segments"]) + 3, 4, 33)
    for labels, row in zip(predicted.label_ids, rows, strict=True):
        assert labels[labels >= 0].reshape(-1, 4).T.tolist() == row["audio_codes"]

    (resumed := new("resumed")).train(str(tmp_path / "whole/checkpoint-4"))
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "whole/checkpoint-8")
    torch.testing.assert_close(resumed.model.state_dict(), saved.state_dict())
    assert saved.codec.fingerprint() == tiny_tts().codec.fingerprint()


def test_the_bundled_voice_is_aligned_without_a_training_set_and_learns(tmp_path):
    model = lace_hf.load_tts("lace-mini-tts")
    texts = ["Please call me back tomorrow.", "It rains."]
    said = model.generate(**model.config.processor()(texts), seed=1)
    rows = [
        {"text": text, "audio_codes": codes[:, durations[0] > 0], "durations": durations[:, durations[0] > 0]}
        for text, codes, durations in zip(texts, said.audio_codes.numpy(), said.durations.numpy(), strict=True)
    ]
    collator = lace_hf.LaceTTSCollator(model)
    errors = (collator(rows)["phoneme_moves"].cumsum(-1) - said.phoneme_moves.cumsum(-1))[0].abs()
    assert errors.float().mean() < 0.7
    trainer = trainer_for(model, collator, rows, tmp_path, max_steps=2, learning_rate=1e-4, save_strategy="no")
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before


def test_a_reference_is_another_clip_of_the_speaker(tts, rows):
    def references(collator, indices):
        batch = collator([rows[index] for index in indices])
        pairs = zip(batch["reference_codes"], batch["reference_durations"], strict=True)
        return [codes[:, durations[0] > 0].tolist() for codes, durations in pairs]

    codes = list(rows["audio_codes"])
    assert references(lace_hf.LaceTTSCollator(tts, rows, 0), [0, 2]) == [codes[1], codes[3]]
    assert references(lace_hf.LaceTTSCollator(tts, None, 0), [0, 1, 2]) == [codes[1], codes[0], [[]] * 4]
    assert not np.size(references(lace_hf.LaceTTSCollator(tts, rows, 1), [0, 1]))


def test_rows_that_cannot_be_trained_on_say_why(tts, rows, corpus, tmp_path):
    assert len(lace_hf.LaceTTSCollator(tts, corpus / "tokens").rows) == 5
    with pytest.raises(ValueError, match="another codec"):
        lace_hf.LaceTTSCollator(tiny_tts(2), corpus / "tokens")
    collator = lace_hf.LaceTTSCollator(tts)
    with pytest.raises(ValueError, match="remove_unused_columns=False"):
        trainer_for(tts, collator, rows, tmp_path, remove_unused_columns=True).evaluate()
    with pytest.raises(ValueError, match="The clip 0 has no text"):
        collator([rows[0] | {"text": ""}])
    with pytest.raises(ValueError, match="The clip 0 was tokenized with another codec"):
        lace_hf.LaceTTSCollator(tiny_tts(2))([rows[0]])
    with pytest.raises(ValueError, match="this model's 2 aligned layers"):
        lace_hf.LaceTTSCollator(tiny_tts(2))([rows[0] | {"fingerprint": None}])
    with pytest.raises(ValueError, match=r"Write LaceTTSCollator\(model, rows\)"):
        lace_hf.LaceTTSCollator(tiny_tts(**SMALL_MODEL))
