import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, AutoProcessor

from lace_hf import LaceTTSConfig, LaceTTSForCausalLM
from lace_hf.quantization.segments import stack_padded
from lace_hf.tts.heads import CodeTables
from lace_hf.tts.sequences import apply_delay, undo_delay
from tests.helpers.signals import speech
from tests.helpers.subprocesses import run_python
from tests.helpers.tiny_models import SMALL_MODEL, tiny_tts
from tests.helpers.tts_inputs import collate, example


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def test_the_delay_pattern():
    delayed = apply_delay(torch.tensor([[[1, 2, 0], [3, 4, 0], [5, 6, 0]]]), torch.tensor([2]), before=8, after=9)
    assert delayed.tolist() == [[[1, 2, 9, 9, 9, 9], [8, 3, 4, 9, 9, 9], [8, 8, 5, 6, 9, 9]]]


@given(st.integers(1, 6), st.lists(st.integers(1, 9), min_size=1, max_size=3))
def test_undoing_the_delay_restores_the_tokens(layers, lengths):
    codes, lengths = stack_padded([torch.randint(1, 99, (layers, n)) for n in lengths]), torch.tensor(lengths)
    assert torch.equal(undo_delay(apply_delay(codes, lengths, -1, -2), lengths), codes)


@torch.no_grad()
def test_no_position_sees_its_own_target(any_tts):
    tts, inputs = any_tts, example()
    before = tts(**inputs)

    def first_changed_step(**change):
        after = tts(**inputs | change)
        differs = (after.logits != before.logits).flatten(2).any(-1) | (
            after.duration_logits != before.duration_logits
        ).any(-1)
        return differs[0].tolist().index(True) if differs.any() else differs.shape[1]

    for segment in range(7):
        durations = inputs["durations"].clone()
        durations[..., segment] = durations[..., segment] % 4 + 1
        assert first_changed_step(durations=durations) == segment + 1
        if tts.config.track_phonemes:
            moves = inputs["phoneme_moves"].clone()
            moves[0, segment] ^= 1
            assert first_changed_step(phoneme_moves=moves) == segment + 1
        for layer in range(4):
            codes = inputs["audio_codes"].clone()
            codes[0, layer, segment] ^= 1
            assert first_changed_step(audio_codes=codes) == segment + layer + 1
    assert first_changed_step(reference_codes=inputs["reference_codes"] ^ 1) == 0
    assert first_changed_step(input_ids=inputs["input_ids"] + 1) == 0


@pytest.mark.parametrize("layers", [1, 2, 4])
@pytest.mark.parametrize("options", [{}, SMALL_MODEL])
@torch.no_grad()
def test_the_loss_is_over_the_speech_alone_whatever_the_padding(layers, options):
    tts = tiny_tts(layers, **options)
    items = [example(5, 6, 7, layers), example(9, 0, 2, layers), example(2, 11, 4, layers)]
    code_terms, duration_terms, move_terms = [], [], []
    for item in items:
        output, codes, segments = tts(**item), item["audio_codes"][0], item["audio_codes"].shape[-1]
        surprise = -output.logits[0].log_softmax(-1)
        code_terms += [surprise[s + layer, layer, codes[layer, s]] for layer in range(layers) for s in range(segments)]
        code_terms += [surprise[segments, 0, 32]]
        probabilities = output.duration_logits[0].softmax(-1)[range(segments), item["durations"][0, 0] - 1]
        duration_terms += list(-((1 - probabilities) ** 2) * probabilities.log())
        if options:
            moves = output.move_logits[0].log_softmax(-1)
            move_terms += list(-moves[range(segments), item["durations"][0, 0] - 1, item["phoneme_moves"][0]])
    batch = collate(items)
    batch["audio_codes"] = batch["audio_codes"].masked_fill(batch["durations"] == 0, 17)
    expected = torch.stack(code_terms).mean() + 3 * torch.stack(duration_terms).mean()
    expected += torch.stack(move_terms).mean() if options else 0
    torch.testing.assert_close(tts(**batch, labels=batch["audio_codes"]).loss, expected)


def test_with_a_decay_each_layer_counts_less_than_the_one_before():
    item = example()
    output, codes = tiny_tts(layer_loss_decay=0.5)(**item, labels=item["audio_codes"]), item["audio_codes"][0]
    surprise = -output.logits[0].log_softmax(-1)
    terms = [(0.5**layer, surprise[s + layer, layer, codes[layer, s]]) for layer in range(4) for s in range(7)]
    terms += [(1, surprise[7, 0, 32])]
    expected = sum(weight * term for weight, term in terms) / sum(weight for weight, _ in terms)
    torch.testing.assert_close(output.code_loss, expected)


def test_labels_of_minus_100_add_no_loss(tts):
    inputs = example()
    output = tts(**inputs, labels=torch.full_like(inputs["audio_codes"], -100))
    torch.testing.assert_close(output.loss, F.cross_entropy(output.logits[:, 7, 0], torch.tensor([32])))


def test_the_codec_stays_frozen_and_in_float32(any_tts, tmp_path):
    tts = any_tts
    tts.save_pretrained(tmp_path)
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16, output_loading_info=True)
    assert not any(report.values())
    inputs = example()
    model.train()(**inputs, labels=inputs["audio_codes"]).loss.backward()
    assert not model.codec.training
    assert {parameter.dtype for parameter in model.codec.parameters()} == {torch.float32}
    assert model.codec.fingerprint() == tts.codec.fingerprint()
    spoken = model.eval().generate(inputs["input_ids"], reference_values=speech()[None, None], max_new_tokens=5)
    assert spoken.audio[0].numpy().dtype == "float32"
    for name, parameter in model.named_parameters():
        assert parameter.requires_grad == (parameter.grad is not None) == (not name.startswith("codec."))


def test_a_tracking_model_needs_the_transitions_of_its_speech():
    inputs = example()
    for moves in (None, inputs["phoneme_moves"][:, 1:], inputs["phoneme_moves"] + 5):
        with pytest.raises(ValueError, match="needs phoneme_moves"):
            tiny_tts(track_phonemes=True)(**inputs | {"phoneme_moves": moves})


@torch.no_grad()
def test_text_dropout_hides_the_text_in_training_alone():
    tts, inputs = tiny_tts(text_dropout=1, dropout=0), example()
    other = inputs | {"input_ids": inputs["input_ids"] + 1}
    assert not torch.equal(tts(**inputs).logits, tts(**other).logits)
    assert torch.equal(tts.train()(**inputs).logits, tts(**other).logits)


@pytest.mark.parametrize(("options", "auxiliary"), [({}, []), (SMALL_MODEL, ["hold_head", "tracker"])])
def test_the_parameters_keep_the_order_that_saved_optimizer_states_depend_on(options, auxiliary):
    names = [name.split(".")[0] for name, _ in tiny_tts(**options).named_parameters()]
    papers = ["codec", "decoder", "codes", "embed_marks", "embed_durations", "duration_head"]
    assert list(dict.fromkeys(names)) == papers + auxiliary


def test_the_defaults_are_the_papers():
    with torch.device("meta"):
        model = LaceTTSForCausalLM(LaceTTSConfig())
    assert (type(model.codes), model.hold_head, model.tracker) == (CodeTables, None, None)
    decoder = model.decoder.config
    sizes = (decoder.num_hidden_layers, decoder.num_attention_heads, decoder.hidden_size, decoder.intermediate_size)
    assert sizes == (24, 16, 1024, 4096)
    assert (decoder.hidden_dropout, model.num_layers, model.config.duration_loss_weight) == (0.1, 32, 3)
    assert (model.generation_config.top_p, model.generation_config.temperature, model.generation_config.top_k) == (
        0.8,
        1,
        0,
    )


def test_bad_inputs_are_refused(tts):
    inputs = example()
    for change, message in [
        (
            {"durations": inputs["durations"].roll(1, -1).where(torch.arange(4)[:, None] > 0, inputs["durations"])},
            "union_align",
        ),
        ({"audio_codes": inputs["audio_codes"][:, :3], "durations": inputs["durations"][:, :3]}, "3 layers"),
        ({"audio_codes": inputs["audio_codes"] + 32}, "from 0 to 31"),
        ({"reference_values": speech()[None, None]}, "not both"),
        ({"input_ids": torch.ones(1, 601, dtype=int), "attention_mask": None}, "Split it into sentences"),
    ]:
        with pytest.raises(ValueError, match=message):
            tts(**inputs | change)


def test_with_a_reference_level_the_level_of_a_clip_does_not_matter():
    model = tiny_tts(reference_level=-24)
    clips = torch.stack([speech(), speech() / 64, speech() * 10 ** (-24 / 20) / speech().std()])[:, None]
    codes, _ = model.reference_tokens(clips, None)
    assert torch.equal(codes[0], codes[1])
    assert torch.equal(codes[2], tiny_tts().reference_tokens(clips, None)[0][2, :, : codes.shape[-1]])


def test_a_saved_folder_works_in_a_new_process_with_no_import(tts, tmp_path):
    tts.generation_config.max_new_tokens = 300
    tts.save_pretrained(tmp_path / "first")
    tts.generation_config.max_new_tokens = 10_000
    script = """
import numpy as np
from transformers import AutoModelForCausalLM, AutoProcessor, pipeline, set_seed

processor = AutoProcessor.from_pretrained("first", trust_remote_code=True)
model = AutoModelForCausalLM.from_pretrained("first", trust_remote_code=True)
model.save_pretrained("second")
processor.save_pretrained("second")
assert type(processor).__name__ == "LaceTTSProcessor"
set_seed(1)
expected = model.generate(**processor("Hello there.")).audio[0]
"""
    by_pipeline = """
import numpy as np
from transformers import pipeline, set_seed

speaker = pipeline("text-to-speech", model="second", trust_remote_code=True, device="cpu")
set_seed(1)
spoken = speaker("Hello there.")
assert spoken["sampling_rate"] == 24_000
assert np.array_equal(spoken["audio"], np.load("expected.npy"))
voice = {"audio": np.load("voice.npy"), "sampling_rate": 24_000}
arguments = {"preprocess_params": voice, "generate_kwargs": {"do_sample": False}}
texts = ["Yes.", "A much longer text."]
for together, text in zip(speaker(texts, batch_size=2, **arguments), texts):
    assert np.array_equal(together["audio"], speaker(text, **arguments)["audio"])
"""
    np.save(tmp_path / "voice.npy", speech().numpy())
    for code in (script + "np.save('expected.npy', expected)", by_pipeline):
        run_python("-c", code, cwd=tmp_path, HF_HOME=str(tmp_path / "home"))
    assert {path.name for path in (tmp_path / "second").glob("*.py")} == {"lace_auto.py"}


def test_a_saved_folder_names_no_local_path(mini, tmp_path):
    LaceTTSForCausalLM.from_codec(mini, num_hidden_layers=1, hidden_size=32).save_pretrained(tmp_path / "first")
    AutoModelForCausalLM.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    AutoProcessor.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    saved = "".join(path.read_text() for path in tmp_path.glob("*/*.json"))
    assert mini.name_or_path not in saved
    assert str(tmp_path) not in saved
