"""Preparing a language model for audio ids, and keeping it with its processor."""

import json
import pickle
import shutil

import datasets
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoProcessor, pipeline

from lace_hf import LaceLMProcessor
from tests.helpers.language_models import byte_tokenizer, tiny_lm
from tests.helpers.signals import speech
from tests.helpers.stand_in_hub import serving
from tests.helpers.subprocesses import run_python
from tests.helpers.tiny_models import tiny_codec

INPUTS = {"text": "Hi.", "audio": speech(3000), "sampling_rate": 24_000, "output_labels": True}


@pytest.fixture(scope="module")
def processor(tiny):
    return LaceLMProcessor.from_codec(tiny, byte_tokenizer(), compression_rate=0.5, num_quantizers=3)


@pytest.mark.parametrize(
    ("kind", "fields"),
    [("llama", {}), ("gpt2", {}), ("phi", {}), ("qwen2", {"vocab_size": 512, "dtype": "bfloat16"})],
    ids=["untied", "tied", "with a bias", "with spare rows"],
)
def test_resizing_keeps_the_text_and_starts_each_audio_id_apart(processor, kind, fields):
    model, text = tiny_lm(kind, **fields), torch.arange(250, 258)[None]
    before = model(text).logits[..., :258]
    processor.resize_model(model)
    torch.testing.assert_close(model(text).logits[..., :258], before)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        added = layer.weight[258 : len(processor.tokenizer)].float()
        assert (len(added), len(added.unique(dim=0))) == (102, 102)
        assert added.std().item() == pytest.approx(layer.weight[:258].std().item(), rel=0.2)
    assert model(**processor(**INPUTS)).loss < 7
    settings = model.generation_config
    assert (settings.eos_token_id, settings.max_length) == (257, 128)


def test_like_codewords_start_with_like_embeddings(codec):
    model = LaceLMProcessor.from_codec(codec, byte_tokenizer()).resize_model(tiny_lm(hidden_size=256))
    codewords = codec.quantizer.decode(torch.arange(32)[None])
    distances = [torch.pdist(each) for each in (codewords, model.get_input_embeddings().weight[258:290])]
    assert torch.stack(distances).corrcoef()[0, 1] > 0.4


def test_a_prepared_model_keeps_its_weights_and_refuses_another_processor(processor, tiny):
    model = processor.resize_model(tiny_lm())
    model.get_input_embeddings().weight.data.fill_(1)
    assert processor.resize_model(model).get_input_embeddings().weight.eq(1).all()
    for codec, layers in [(tiny, 2), (tiny_codec(seed=1), 3)]:
        other = LaceLMProcessor.from_codec(codec, byte_tokenizer(), num_quantizers=layers)
        with pytest.raises(ValueError, match="audio ids of another codec"):
            other.resize_model(model)
        with pytest.raises(ValueError, match="audio ids of another codec"):
            next(other.stream(model, **other("a")))
    with pytest.raises(ValueError, match="already has audio tokens"):
        LaceLMProcessor.from_codec(tiny, processor.tokenizer, num_quantizers=2)


def test_a_saved_model_that_was_resized_by_hand_keeps_its_weights(processor, tmp_path):
    (model := tiny_lm(vocab_size=384)).save_pretrained(tmp_path)
    loaded = processor.resize_model(AutoModelForCausalLM.from_pretrained(tmp_path))
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


def test_tokens_that_the_user_adds_later_get_rows_too(tiny):
    processor = LaceLMProcessor.from_codec(tiny, byte_tokenizer())
    model = processor.resize_model(tiny_lm())
    processor.tokenizer.add_tokens(["[laugh]"])
    assert processor.resize_model(model)(**processor("[laugh]")).logits.shape == (1, 3, 393)


def test_a_reloaded_adapter_speaks_to_the_end_of_its_context(processor, tmp_path):
    tiny_lm().save_pretrained(tmp_path / "text")
    base = processor.resize_model(AutoModelForCausalLM.from_pretrained(tmp_path / "text"))
    config = peft.LoraConfig(task_type="CAUSAL_LM", modules_to_save=["embed_tokens", "lm_head"])
    (model := peft.get_peft_model(base, config)).save_pretrained(tmp_path / "adapter")
    processor.save_pretrained(tmp_path / "adapter")
    said, again = (
        torch.cat(list(processor.stream(each, processor("a"), suppress_tokens=[257])))
        for each in (model, peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"))
    )
    assert len(said) > 40 * 320
    assert said.equal(again)


GEMMA = {"vocab_size_per_layer_input": 258, "hidden_size_per_layer_input": 8, "head_dim": 16, "pad_token_id": 0}
GEMMA |= {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}


@pytest.mark.parametrize(
    ("kind", "fields"), [("llama", {}), ("llama", {"tie_word_embeddings": True}), ("gemma4_text", GEMMA)]
)
def test_an_adapter_stores_only_the_new_rows_and_reloads_exactly(processor, tmp_path, kind, fields):
    def base():
        return processor.resize_model(AutoModelForCausalLM.from_pretrained(tmp_path / "text"))

    tiny_lm(kind, **fields).save_pretrained(tmp_path / "text")
    model, batch = base(), processor(**INPUTS)
    rows = processor.trainable_token_indices(model)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=rows))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    before = model(**batch).loss
    before.backward()
    optimizer.step()
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)

    stored = peft.load_peft_weights(tmp_path / "adapter")
    assert {len(each) for name, each in stored.items() if "lora" not in name} == {102}
    loaded = peft.PeftModel.from_pretrained(base(), tmp_path / "adapter")
    assert loaded(**batch).loss < before
    assert loaded(**batch).logits.equal(model(**batch).logits)


def test_spare_rows_that_are_all_alike_start_apart_too(processor, tmp_path):
    model = tiny_lm(vocab_size=384)
    model.get_input_embeddings().weight.data[258:] = 0
    model.save_pretrained(tmp_path)
    loaded = processor.resize_model(AutoModelForCausalLM.from_pretrained(tmp_path))
    assert len(loaded.get_input_embeddings().weight[258:360].unique(dim=0)) == 102


def test_a_text_models_sampling_is_not_kept_for_speech(processor):
    model = tiny_lm()
    model.generation_config.update(do_sample=True, top_k=20, repetition_penalty=1.1)
    settings = processor.resize_model(model).generation_config
    assert (settings.top_k, settings.repetition_penalty) == (0, 1)


def test_batches_that_another_collator_spoiled_are_refused(processor):
    model = processor.resize_model(tiny_lm(max_position_embeddings=2048)).train()
    long = processor("a", audio_ids=[0, 32, 64] * 400, output_labels=True).input_ids
    assert model(long).logits.isfinite().all()
    for spoiled, ids, message in [
        (model, torch.tensor([[1, 33, 65, 70, 257]]), "a token set's own ids"),
        (model, long[:, :1024], "max_length=None"),
        (processor.resize_model(tiny_lm("gpt2")).train(), long, "this model takes 128"),
    ]:
        with pytest.raises(ValueError, match=message):
            spoiled(ids)


def test_the_speech_pipeline_knows_the_sampling_rate(processor, tmp_path):
    processor.save_pretrained(tmp_path)
    processor.resize_model(tiny_lm()).save_pretrained(tmp_path)
    speaker = pipeline("text-to-speech", str(tmp_path), device="cpu")
    said = speaker("Hi.", generate_kwargs={"logits_processor": [processor.logits_processor()], "max_new_tokens": 9})
    assert (said["sampling_rate"], said["audio"].std() > 0) == (24_000, True)


def test_what_the_ids_mean_cannot_be_assigned(processor):
    with pytest.raises(AttributeError, match="Make another processor"):
        processor.options = processor.codec.config.options()


def test_it_pickles_with_any_codec_and_to_the_same_hash(codec):
    processor = LaceLMProcessor.from_codec(codec, byte_tokenizer())
    fresh = datasets.fingerprint.Hasher.hash(LaceLMProcessor.from_codec(codec, byte_tokenizer()))
    ids = processor(**INPUTS).input_ids
    assert pickle.loads(pickle.dumps(processor))(**INPUTS).input_ids.equal(ids)
    assert datasets.fingerprint.Hasher.hash(processor) == fresh


def test_checkpoints_share_their_codecs_disk_and_each_loads_alone(processor, tmp_path):
    for name in ("checkpoint-1", "checkpoint-2", "."):
        processor.save_pretrained(tmp_path / name)
    assert len({path.stat().st_ino for path in tmp_path.rglob("model.safetensors")}) == 1
    LaceLMProcessor.from_codec(tiny_codec(seed=1), byte_tokenizer()).save_pretrained(tmp_path)
    shutil.rmtree(tmp_path / "checkpoint-1")
    assert AutoProcessor.from_pretrained(tmp_path / "checkpoint-2").codec.fingerprint() == processor.codec.fingerprint()


def test_it_loads_from_a_folder_with_its_codec_options_and_offset(processor, tmp_path):
    processor.save_pretrained(tmp_path / "first")
    AutoProcessor.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "again/inner")
    loaded = LaceLMProcessor.from_pretrained(tmp_path / "again", subfolder="inner")
    assert (loaded.options, loaded.vocabulary) == (processor.options, processor.vocabulary)
    assert (ids := loaded(**INPUTS).input_ids).equal(processor(**INPUTS).input_ids)
    assert loaded.decode(ids).equal(processor.decode(ids))


def test_a_folder_whose_parts_do_not_belong_together_is_refused(processor, tmp_path):
    processor.save_pretrained(tmp_path)
    shutil.rmtree(tmp_path / "codec")
    tiny_codec(seed=1).save_pretrained(tmp_path / "codec")
    with pytest.raises(ValueError, match="not the one that its processor was saved with"):
        AutoProcessor.from_pretrained(tmp_path)
    (tmp_path / "processor_config.json").write_text(json.dumps(processor.to_dict() | {"ids_version": 3}))
    with pytest.raises(ValueError, match="need a newer lace-hf"):
        AutoProcessor.from_pretrained(tmp_path)


def test_from_the_hub_the_model_needs_nothing_of_ours_and_the_processor_no_import(processor, tmp_path):
    processor.save_pretrained(tmp_path / "speaker")
    processor.resize_model(tiny_lm()).save_pretrained(tmp_path / "speaker")
    script = """
import sys, transformers
server = transformers.pipeline("text-generation", "a/speaker", device="cpu")
forced = {"do_sample": False, "sequence_bias": [[[300], 99.0]], "max_new_tokens": 3}
(answer,) = server("Hi.<lace_speech>", return_full_text=False, **forced)
print(answer["generated_text"], "lace_hf" in sys.modules)
transformers.AutoProcessor.from_pretrained("a/speaker", trust_remote_code=True).push_to_hub("a/copy")
print(len(transformers.AutoProcessor.from_pretrained("a/copy").decode(answer["generated_text"])))
"""
    with serving() as hub:
        hub.add("a/speaker", tmp_path / "speaker")
        printed = run_python("-c", script, **hub.environment(tmp_path / "home")).stdout
    assert printed.split() == ["<lace_1_10>" * 3, "False", "960"]
