import json

import evaluate
import numpy as np
import pytest
import soundfile
import torch
from transformers import Wav2Vec2FeatureExtractor, WavLMConfig, WavLMForXVector

from lace_hf import evaluation
from lace_hf.byte_io import open_input
from lace_hf.cli.main import run
from lace_hf.evaluation import systems
from lace_hf.evaluation.corpus import Corpus
from lace_hf.evaluation.metrics import SCORERS, MetricModels, Pair, Ratio, Unavailable, WordErrors
from lace_hf.evaluation.metrics.quality import word_errors
from lace_hf.evaluation.report import results_table
from lace_hf.evaluation.runner import Evaluator, summarise
from lace_hf.evaluation.systems import Opus
from lace_hf.format.reader import LaceReader
from lace_hf.quantization.segments import to_ends
from tests.helpers.signals import noise, speech
from tests.helpers.tiny_models import tiny_codec

CLEAN = speech(48_000).numpy()
NOISY = CLEAN + 0.02 * np.random.default_rng(0).standard_normal(48_000).astype(np.float32)
DEMO_TEXT = "This voice is synthetic. Each layer of the codec decides for itself which frames belong together."


@pytest.fixture
def data(tmp_path):
    """Two speakers with two clips each, one of them silent."""
    lines = ["file_name,speaker_id,text_normalized"]
    (tmp_path / "data").mkdir()
    for index in range(4):
        soundfile.write(tmp_path / f"data/{index}.wav", speech(30_000, 30_000 * index + 3000) * (index < 3), 24_000)
        lines.append(f"{index}.wav,{index // 2},Hi.")
    (tmp_path / "data/metadata.csv").write_text("\n".join(lines))
    return tmp_path / "data"


@pytest.fixture
def lace(capsys):
    return lambda line: run(line.split()) or capsys.readouterr().out


class TestModules:
    @pytest.mark.parametrize(("name", "perfect"), [("pesq", 4.644), ("stoi", 1)])
    def test_a_failure_is_reported_and_never_enters_the_mean(self, name, perfect):
        metric = evaluation.load(name)
        assert isinstance(metric, evaluate.Metric)
        clips = [CLEAN, 0 * CLEAN, CLEAN[:1000]]
        result = metric.compute(predictions=clips, references=clips, sampling_rate=24_000)
        assert result[name] == pytest.approx(perfect, abs=1e-3)
        assert result[f"{name}_failed"] == {1: "a constant signal", 2: result[f"{name}_failed"][2]}
        assert metric.compute(predictions=[NOISY], references=[CLEAN], sampling_rate=24_000)[name] < perfect - 0.01
        assert metric.compute(predictions=[CLEAN], references=[0 * CLEAN], sampling_rate=24_000)[name] is None

    def test_stoi_does_not_pass_off_too_little_speech_as_a_score(self):
        clip = np.pad(CLEAN[:3000], (0, 20_000))
        with pytest.raises(ValueError, match="too little speech"):
            SCORERS["stoi"](MetricModels())(Pair(clip, clip, 24_000))

    def test_costs(self):
        durations = [[[2, 1, 0], [1, 1, 1]], [[3], [3]]]
        assert evaluation.load("bitrate").compute(predictions=durations)["bitrate"] == pytest.approx(
            (4 * 12 + 30) * 75 / 6
        )
        assert evaluation.load("frame_rate").compute(predictions=durations)["frame_rate"] == pytest.approx(3.5 * 75 / 6)
        assert evaluation.load("rtf").compute(predictions=[1, 2], references=[2, 10]) == {"rtf": 0.25}

    def test_word_errors_use_whispers_basic_normalizer(self):
        assert word_errors("It's fine, (cough) Bob!", "it s FINE bob") == (0, 4)
        assert word_errors("one two three", "one 2 three four") == (200, 3)

    @pytest.mark.real_weights
    def test_wer_with_whisper(self):
        try:
            metric = evaluation.load("wer", asr_model="openai/whisper-tiny")
        except Unavailable as error:
            pytest.skip(str(error))
        clip = speech(148_000, 0).numpy()
        assert metric.compute(predictions=[clip], references=[DEMO_TEXT], sampling_rate=24_000)["wer"] < 20
        assert metric.compute(predictions=[clip], references=["Other words."], sampling_rate=24_000)["wer"] > 100
        late = np.concatenate([clip, np.zeros(25 * 24_000, np.float32), clip])
        assert metric.clip_metric.transcribe(Pair(late, late, 24_000)).lower().count("together") == 2

    def test_wer_with_a_ctc_model(self):
        try:
            metric = evaluation.load("wer", asr_model="facebook/wav2vec2-base-960h")
        except Unavailable as error:
            pytest.skip(str(error))
        assert (
            metric.compute(predictions=[speech(148_000, 0).numpy()], references=[DEMO_TEXT], sampling_rate=24_000)[
                "wer"
            ]
            < 20
        )

    def test_speaker_similarity_with_a_small_random_wavlm(self, tmp_path):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
        config = WavLMConfig(**sizes, conv_dim=[8] * 7, tdnn_dim=[8] * 5, xvector_output_dim=8, initializer_range=0.5)
        WavLMForXVector(config).save_pretrained(tmp_path)
        Wav2Vec2FeatureExtractor().save_pretrained(tmp_path)
        metric = evaluation.load("speaker_similarity", speaker_model=str(tmp_path))
        same = metric.compute(predictions=[CLEAN, CLEAN[:7500]], references=[CLEAN] * 2, sampling_rate=24_000)
        assert same == {
            "speaker_similarity": pytest.approx(1),
            "speaker_similarity_failed": {1: "shorter than 0.325 s"},
        }
        assert (
            metric.compute(predictions=[NOISY], references=[CLEAN], sampling_rate=24_000)["speaker_similarity"] < 0.9999
        )

    def test_utmos_runs_remote_code_only_when_allowed(self, monkeypatch):
        calls = []

        class StandIn(torch.nn.Module):
            def forward(self, audio, sampling_rate):
                calls.append((tuple(audio.shape), sampling_rate))
                return torch.tensor([len(calls)])

        monkeypatch.setattr(torch.hub, "load", lambda *names, **_: calls.append(names) or StandIn())
        with pytest.raises(Unavailable, match="trust-remote-code"):
            evaluation.load("utmos")
        result = evaluation.load("utmos", trust_remote_code=True).compute(predictions=[CLEAN] * 2, sampling_rate=24_000)
        assert calls == [("tarepan/SpeechMOS:v1.2.0", "utmos22_strong"), *[((1, 32_000), 16_000)] * 2]
        assert result["utmos"] == 2.5


def test_intervals_resample_speakers_and_the_clips_of_a_single_one():
    def interval(speakers):
        records = [
            {"id": n, "speaker_id": s, "scores": {"x": [n // 50, 1]}, "failed": {}} for n, s in enumerate(speakers)
        ]
        return [summarise(records)["x"][key] for key in ("low", "value", "high")]

    assert interval(range(100)) == pytest.approx([0.4, 0.5, 0.6], abs=0.02)
    assert interval([0] * 50 + [1] * 50) == [0, 0.5, 1]
    assert interval([0] * 100) == interval(range(100))
    assert interval([0]) == [None, 0, None]


def test_evaluate_reports_what_it_could_not_measure(lace, data, tmp_path):
    (tmp_path / "empty").mkdir()
    flags = f"--metrics pesq,utmos,speaker_similarity --speaker-model {tmp_path}/empty"
    printed = lace(f"evaluate {data} {flags} --json {tmp_path}/out.json")
    results = json.loads((tmp_path / "out.json").read_text())
    assert set(results["metrics"]) == {"bitrate", "frame_rate", "steps", "segments", "rtf", "pesq"}
    assert set(results["unavailable"]) == {"utmos", "speaker_similarity"}
    assert (results["metrics"]["pesq"]["clips"], results["metrics"]["pesq"]["failed"]) == (3, {"a constant signal": 1})
    assert results["metrics"]["pesq"]["value"] > 3
    assert all(words in printed for words in ("UTMOS is unavailable", "PESQ leaves out 1", "4 clips of data"))
    assert str(tmp_path) not in json.dumps(results)


def test_opus_is_matched_by_its_payload_and_comes_back_in_time(data):
    clips = list(Corpus(data).clips(24_000))[:3]
    renditions = [Opus.matched(7000, clips, 24_000)(clip) for clip in clips]
    assert 7000 <= np.mean([np.divide(*each.costs["bitrate"]) for each in renditions]) < 7210
    _, audio = Opus(32_000, 24_000)(clips[0]).audio[0]
    clip = clips[0].audio
    assert audio.shape == clip.shape
    assert abs(np.correlate(audio, clip[500:-500]).argmax() - 500) <= 3


def test_table_1_marks_the_rows_that_share_weights(lace, tiny, data, tmp_path):
    tiny.save_pretrained(tmp_path / "tiny")
    lace(f"reproduce table1 {data} {tmp_path} --metrics stoi --limit 1 --weights dp={tmp_path}/tiny")
    lines = [
        line.strip("| ").split("|") for line in (tmp_path / "table1.md").read_text().splitlines() if line[:1] == "|"
    ]
    rows = {name.strip(): [cell.strip() for cell in cells] for name, *cells in lines[2:]}
    assert {"original", "opus", "plain-11", "plain-12", "plain-32", "cosine", "density+lace", "joint+lace"} < set(rows)
    assert [rows[name][0] for name in ("opus", "plain-11", "dp+lace", "dp")] == ["", "A", "A", "B"]
    assert [float(rows[name][2]) for name in ("dp+lace", "cosine+lace")] == pytest.approx([8.64] * 2, abs=0.2)
    assert float(rows["opus"][2]) >= 8.64


@pytest.mark.parametrize("what", ["figure3", "figure4", "figure5"])
def test_figures(lace, tiny, data, tmp_path, what):
    tiny.save_pretrained(tmp_path / "tiny")
    lace(f"reproduce {what} {data} {tmp_path} --model {tmp_path}/tiny --metrics stoi --limit 2 --bitrates 0.5 1")
    assert (tmp_path / f"{what}.png").read_bytes()[1:4] == b"PNG"
    if what == "figure3":
        assert len(list((tmp_path / what).glob("*.json"))) == 10
        return
    values = json.loads((tmp_path / what / "values.json").read_text())
    if what == "figure4":
        assert [sum(density) * 2 / 80 for density in values.values()] == pytest.approx([1] * 4)
    else:
        assert values["joint"]["0.3"][-1] < values["single compression"]["0.3"][-1]


def test_steps_and_the_papers_comparisons_on_a_codec_with_two_stacks_and_a_rate_penalty(lace, data, tmp_path):
    search = {"bandwidth": 1.5, "threshold": 0.1, "compression_rate": 0.8, "full_rate_layers": 1, "beam_size": 2}
    tiny_codec("mimi", num_codebooks=8, max_duration=8, **search).save_pretrained(tmp_path / "tiny")
    for what in ("steps", "table1", "figure5"):
        lace(f"reproduce {what} {data} {tmp_path} --model {tmp_path}/tiny --metrics stoi --limit 2")
    results = {path.stem: json.loads(path.read_text()) for path in tmp_path.glob("[st]*/*.json")}
    steps, segments = (
        {name: each["metrics"].get(cost, {}).get("value") for name, each in results.items() if "metrics" in each}
        for cost in ("steps", "segments")
    )
    assert (steps["plain@1.5"], segments["plain@1.5"], steps["ours@1.5"]) == pytest.approx((75, 300, 75))
    assert steps["single@rate-0.5"] == pytest.approx(37.5, abs=1)
    assert 37.5 < steps["dp@rate-0.5"] < 75
    assert "aligned steps/s" in (tmp_path / "steps.md").read_text()
    assert (tmp_path / "steps.png").read_bytes()[1:4] == b"PNG"
    for row in ("dp+lace", "cosine+lace", "dp@1.5"):
        options = results[row]["setup"]["system"]["options"]
        assert (options["max_duration"], options["beam_size"], options["bandwidth"]) == (4, 1, None)


@pytest.mark.parametrize("samples", [1, 24_000])
def test_plot(lace, tmp_path, samples):
    soundfile.write(tmp_path / "in.wav", speech(samples), 24_000)
    lace(f"plot {tmp_path}/in.wav {tmp_path}/out.png --num-quantizers 3")
    assert (tmp_path / "out.png").read_bytes()[1:4] == b"PNG"


def test_plot_shows_the_segments_that_encode_writes(lace, tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr("lace_hf.evaluation.plots.plot_segments", lambda *inputs: drawn.append(inputs[2]))
    monkeypatch.setattr("lace_hf.evaluation.plots.save_figure", lambda _, path, force: path.touch())
    soundfile.write(tmp_path / "in.wav", np.pad(speech(), (0, 24_000)), 24_000)
    lace(f"plot {tmp_path}/in.wav {tmp_path}/out.png")
    lace(f"encode {tmp_path}/in.wav {tmp_path}/out.lace")
    with open_input(tmp_path / "out.lace") as stream:
        (block,) = LaceReader(stream, "out.lace").blocks()
    assert drawn[0].max() > 4
    np.testing.assert_array_equal(to_ends(drawn[0]), block.ends[0])


class TestSynthesis:
    @pytest.fixture(autouse=True)
    def _a_whisper_that_likes_short_clips(self, monkeypatch):
        monkeypatch.setattr(WordErrors, "__init__", lambda self, models: None)
        monkeypatch.setattr(WordErrors, "__call__", lambda self, pair: Ratio(len(pair.audio)))

    def test_the_best_candidate_is_scored_beside_the_single_sample_mean(self, tts, data):
        corpus = Corpus(data)
        speaker = systems.TextToSpeech(tts, corpus, candidates=5)
        clips = list(corpus.clips(24_000))
        output = speaker(clips[0])
        lengths = [len(audio) for _, audio in output.audio]
        assert [prefix for prefix, _ in output.audio] == ["", *["single_"] * 5]
        assert lengths[0] == min(lengths[1:]) < max(lengths)
        assert np.array_equal(output.reference, clips[1].audio)
        results = Evaluator(corpus, ["wer"], MetricModels()).run(speaker)
        assert results["metrics"]["wer"]["value"] < results["metrics"]["single_wer"]["value"]
        assert results["metrics"]["wer"]["failed"] == {"The reference clip is silent.": 1}
        assert "WER (%), one sample" in results_table({"tiny": results})

    def test_a_bad_clip_is_no_ones_reference(self, tts, data):
        (data / "metadata.csv").write_text(
            "file_name,speaker_id,text\n0.wav,a,Hi.\n1.wav,a,Hi.\n" + "3.wav,a,Hi.\n" * 9
        )
        (data / "3.wav").write_text("not audio")
        clips = list(Corpus(data).clips(24_000))
        assert np.array_equal(systems.TextToSpeech(tts, Corpus(data), 1)(clips[0]).reference, clips[1].audio)

    def test_a_text_that_cannot_rank_its_candidates_takes_the_first(self, tts, data, monkeypatch):
        monkeypatch.undo()
        monkeypatch.setattr(WordErrors, "__init__", lambda self, models: None)
        clip = next(Corpus(data).clips(24_000))._replace(text="[Illustration.]")
        (_, best), (_, first), _ = systems.TextToSpeech(tts, Corpus(data), candidates=2)(clip).audio
        assert best is first

    def test_table_2(self, lace, tts, data, tmp_path):
        tts.save_pretrained(tmp_path / "tts")
        flags = f"--metrics wer --candidates 2 --limit 1 --weights a={tmp_path}/tts b={tmp_path}/tts"
        assert "listening tests" in lace(f"reproduce table2 {data} {tmp_path} {flags}")
        assert all(words in (tmp_path / "table2.md").read_text() for words in ("| a ", "| b ", "RTF", "segments/s"))
        with pytest.raises(SystemExit, match="Unknown TTS metric pesq"):
            lace(f"evaluate {data} --model {tmp_path}/tts --metrics pesq")


def test_conversation_sets_lace_beside_a_gate_with_as_many_segments(lace, tmp_path):
    (tmp_path / "data").mkdir()
    call = torch.cat([0.02 * speech(36_000), torch.zeros(72_000)]) + noise(108_000, -90)
    soundfile.write(tmp_path / "data/call.wav", call, 24_000, "FLOAT")
    tiny_codec("mimi", bandwidth=1.5, rate_control="search").save_pretrained(tmp_path / "tiny")
    lace(f"reproduce conversation {tmp_path}/data {tmp_path} --model {tmp_path}/tiny --metrics stoi")
    metrics = {path.stem: json.loads(path.read_text())["metrics"] for path in tmp_path.glob("conversation/*.json")}
    plain, gate, ours = (metrics[row] for row in ("plain-RVQ", "silence-gate-with-gain", "LACE"))
    assert plain["segments"]["value"] == pytest.approx(300)
    assert gate["segments"]["value"] == pytest.approx(ours["segments"]["value"], rel=0.05)
    assert ours["segments"]["value"] < 150
    differences = (tmp_path / "conversation.md").read_text().split("LACE less")[1]
    assert f"{ours['stoi']['value'] - plain['stoi']['value']:+.2f}" in differences.splitlines()[2]
    assert (tmp_path / "conversation.png").stat().st_size > 10_000
