"""The card of `push_to_hub`, and the credits that last through any training loop."""

import json

import pytest
import torch
from huggingface_hub import ModelCard
from transformers import AutoModel

import lace_hf
from lace_hf.hub.card import extend_card, write_card
from tests.helpers import ROOT
from tests.helpers.commands import publish
from tests.helpers.language_models import tiny_lm
from tests.helpers.published import transformers_codec
from tests.helpers.stand_in_hub import serving
from tests.helpers.subprocesses import run_python


def card_of(folder):
    publish([str(folder), "me/tuned", "--dry-run", f"{folder}-dry"])
    return ModelCard.load(f"{folder}-dry/README.md")


@torch.no_grad()
def tuned(name, folder):
    """As a user's own loop would leave it."""
    model = AutoModel.from_pretrained(name)
    list(model.parameters())[-1].add_(0.01)
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("name", "credits"),
    [
        (lace_hf.SMALL_CODEC, ["LibriSpeech", "lace-small started", "come from lace-small"]),
        (lace_hf.MINI_TTS, ["Piper", "LibriSpeech", "lace-small started", "fine-tuned from lace-mini-tts"]),
    ],
    ids=["codec", "voice"],
)
def test_a_bundled_models_data_is_credited_after_any_number_of_loops(name, credits, tmp_path):
    card = card_of(tuned(tuned(name, tmp_path / "first"), tmp_path / "second"))
    assert [each for each in credits if each not in card.text] == []
    assert "LibriSpeech" in (tmp_path / "second/CREDITS.md").read_text()
    assert (card.data.license, "no record of training" in card.text) == ("apache-2.0", True)
    assert str(tmp_path) not in (tmp_path / "second/config.json").read_text()


def test_the_data_of_an_earlier_run_is_credited(tiny, tmp_path):
    tiny.save_pretrained(tmp_path / "run")
    (tmp_path / "run/training.json").write_text(json.dumps({"steps": 7, "dataset": "mythicinfinity/libritts"}))
    card = card_of(tuned(tmp_path / "run", tmp_path / "later"))
    assert (card.data.datasets, "Zen et al." in card.text) == (["mythicinfinity/libritts"], True)


def test_an_edited_card_keeps_its_words_and_gains_the_credit_once(small):
    def new():
        return write_card(small.config, "me/mine", None)

    card = extend_card(ModelCard("---\nlanguage: en\n---\n# Mine\n\nMy words."), new())
    assert (card.data.license, card.data.pipeline_tag) == ("apache-2.0", "audio-to-audio")
    assert card.text.startswith("# Mine\n\nMy words.\n\n## Credit and licence")
    assert "LibriSpeech" in card.text
    assert str(extend_card(ModelCard(str(card)), new())) == str(card)
    assert str(extend_card(new(), new())) == str(new())
    with pytest.raises(ValueError, match=r"licence mit, and these weights have apache-2\.0"):
        extend_card(ModelCard("---\nlicense: mit\n---\n"), new())


def test_a_kept_card_does_not_claim_old_results_for_new_weights(small):
    old = ModelCard.load(ROOT / "hub_cards/cards/lace-small.md")
    card = extend_card(old, write_card(small.config, "me/mine", None))
    assert [each in card.text for each in ("an earlier upload", "PESQ", "no record of training")] == [True] * 3
    assert [each in str(card) for each in ("Measured on this", "It was trained for", "model-index")] == [False] * 3


def test_a_publishers_notes_pass_on_as_text(tiny, tmp_path):
    tiny.save_pretrained(tmp_path / "first")
    (tmp_path / "notes.md").write_text("Speech by *ACME* (a@b.example).")
    publish([f"{tmp_path}/first", "me/a", "--notes", f"{tmp_path}/notes.md", "--dry-run", f"{tmp_path}/published"])
    assert (tmp_path / "published/README.md").read_text().count("ACME") == 1
    assert r"Speech by \*ACME\* (a@b.example)." in card_of(tuned(tmp_path / "published", tmp_path / "later")).text


def test_push_to_hub_uploads_what_publish_does(tiny, tmp_path):
    tiny.save_pretrained(tmp_path / "run")
    (tmp_path / "run/training.json").write_text(json.dumps({"steps": 7, "dataset": "a/speech"}))
    tiny_lm().save_pretrained(tmp_path / "text")
    (tmp_path / "text/README.md").write_text("---\nlicense: llama3.2\n---\n")
    script = """
import lace_hf, torch, transformers
codec = transformers.AutoModel.from_pretrained("run")
codec.push_to_hub("me/tuned")
codec.push_to_hub("me/edited", tags="mine")
next(codec.parameters()).data += 1
codec.save_pretrained("changed", push_to_hub=True, repo_id="me/changed", private=True)
lace_hf.LaceTTSForCausalLM.from_codec(lace_hf.load_codec("a/codec"), decoder="a/text").push_to_hub("me/voice")
try:
    codec.push_to_hub("me/tuned", private=True)
except ValueError as error:
    print(error)
"""
    with serving() as hub:
        hub.add("a/codec", tmp_path / "run")
        hub.repos["a/codec"].commit({"README.md": b"---\nlicense: cc-by-nc-4.0\n---\n"})
        hub.add("a/text", tmp_path / "text")
        hub.add("me/edited", tmp_path / "run")
        hub.repos["me/edited"].commit({"README.md": b"---\ntags: [old]\n---\nMy words."})
        assert "is public" in run_python("-c", script, cwd=tmp_path, **hub.environment(tmp_path / "home")).stdout
    pushed, changed, voice, edited = (
        (repo := hub.repos[f"me/{name}"]).commits[repo.head] for name in ("tuned", "changed", "voice", "edited")
    )
    card_of(tmp_path / "run")
    assert {path.name: path.read_bytes() for path in (tmp_path / "run-dry").iterdir()}.items() <= pushed.items()
    assert (hub.repos["me/changed"].private, "training.json" in changed) == (True, False)
    assert ModelCard(changed["README.md"].decode()).data.datasets == ["a/speech"]
    kept = ModelCard(edited["README.md"].decode())
    assert kept.data.tags == ["old", "mine"]
    assert kept.text.startswith("My words.\n\n## Credit and licence")
    card = ModelCard(voice["README.md"].decode())
    assert (card.data.base_model, card.data.license) == (["a/codec", "a/text"], ["cc-by-nc-4.0", "llama3.2"])


def test_a_licence_that_the_hub_does_not_know_keeps_its_name_and_link(tiny, tmp_path):
    tiny.save_pretrained(tmp_path / "base")
    (tmp_path / "base/README.md").write_text("---\nlicense: other\nlicense_name: acme-1\nlicense_link: LICENSE\n---\n")
    with serving() as hub:
        hub.add("a/codec", tmp_path / "base")
        script = "import lace_hf; lace_hf.load_codec('a/codec').save_pretrained('first')"
        run_python("-c", script, cwd=tmp_path, **hub.environment(tmp_path / "home"))
    link = f"https://huggingface.co/a/codec/blob/{hub.repos['a/codec'].head}/LICENSE"
    card = card_of(tuned(tmp_path / "first", tmp_path / "second"))
    assert (card.data.license, card.data.license_name, card.data.license_link) == ("other", "acme-1", link)
    assert f"Its licence is acme-1 ({link})." in (tmp_path / "second/CREDITS.md").read_text()
    with pytest.raises(ValueError, match="licence acme-2, and these weights have acme-1"):
        extend_card(ModelCard("---\nlicense: other\nlicense_name: acme-2\n---\n"), card)
    publish([f"{tmp_path}/second", "me/tuned", "--license", "mit", "--dry-run", f"{tmp_path}/mit"])
    assert "acme" not in (tmp_path / "mit/README.md").read_text()


@pytest.mark.parametrize("link", ["https://acme.example/terms", "LICENSE"])
def test_a_converted_codec_keeps_such_a_licence_too(link, tmp_path):
    transformers_codec("descript/dac_24khz", tmp_path)
    (tmp_path / "README.md").write_text(f"---\nlicense: other\nlicense_name: acme-1\nlicense_link: {link}\n---\n")
    data = write_card(lace_hf.load_codec(tmp_path).config, "me/mine", None).data
    assert (data.license_name, data.license_link) == ("acme-1", None if link == "LICENSE" else link)


def test_a_voice_keeps_such_a_licence_of_its_decoder(tiny, tmp_path):
    tiny_lm().save_pretrained(tmp_path / "text")
    link = "https://acme.example/terms"
    (tmp_path / "text/README.md").write_text(f"---\nlicense: other\nlicense_name: acme-1\nlicense_link: {link}\n---\n")
    lace_hf.LaceTTSForCausalLM.from_codec(tiny, decoder=tmp_path / "text").save_pretrained(tmp_path / "voice")
    card = card_of(tmp_path / "voice")
    assert (card.data.license_name, card.data.license_link) == ("acme-1", link)
    assert f"whose licence is acme-1 ({link}) and applies too" in card.text
