"""How well a similarity metric tells speakers apart, over all pairs of clips of a corpus."""

import argparse

import numpy as np
import torch
from tqdm.auto import tqdm

from lace_hf.evaluation.corpus import Corpus
from lace_hf.evaluation.metrics import MetricModels
from lace_hf.evaluation.metrics.base import RATE
from lace_hf.evaluation.metrics.speakers import SpeakerSimilarity, VoiceSimilarity
from lace_hf.utils import markdown_table

METRICS = {"voice_similarity": VoiceSimilarity, "speaker_similarity": SpeakerSimilarity}


def equal_error(same: np.ndarray, different: np.ndarray) -> tuple[float, float]:
    """The threshold that rejects as large a fraction of `same` as it accepts of `different`, and that fraction."""
    thresholds = np.sort(np.concatenate([same, different]))
    rejected = np.searchsorted(np.sort(same), thresholds) / len(same)
    accepted = 1 - np.searchsorted(np.sort(different), thresholds) / len(different)
    best = np.abs(rejected - accepted).argmin()
    return float(thresholds[best]), float(rejected[best] + accepted[best]) / 2


def separation(data: str, split: str | None, limit: int | None, metric: str) -> str:
    scorer = METRICS[metric](MetricModels())
    corpus = Corpus(data, split, limit)
    clips = tqdm(corpus.clips(RATE), total=len(corpus.rows), leave=False, unit="clip")
    names, vectors = zip(*((clip.speaker_id, scorer.embed(clip.audio, RATE)) for clip in clips), strict=True)
    speakers = np.array(names)
    embeddings = torch.stack(vectors).numpy()
    cosines = embeddings @ embeddings.T
    is_same = speakers[:, None] == speakers
    is_pair = np.tri(len(speakers), k=-1, dtype=bool)
    same = cosines[is_pair & is_same]
    different = cosines[is_pair & ~is_same]
    if len(same) == 0 or len(different) == 0:
        raise SystemExit("It takes two speakers, and two clips of one of them.")
    threshold, error = equal_error(same, different)
    np.fill_diagonal(cosines, -np.inf)
    cells = {
        "clips": str(len(speakers)),
        "speakers": str(len(set(names))),
        "same speaker": f"{same.mean():.3f} ± {same.std():.3f}",
        "different speakers": f"{different.mean():.3f} ± {different.std():.3f}",
        "equal error rate": f"{error:.1%} at {threshold:.3f}",
        "nearest clip has the same speaker": f"{np.mean(speakers[cosines.argmax(1)] == speakers):.1%}",
    }
    return markdown_table(cells, [cells.values()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder of speech, or LibriTTS")
    parser.add_argument("--split", help="of LibriTTS, or a subfolder")
    parser.add_argument("--limit", type=int, help="take this many clips, spread evenly")
    parser.add_argument("--metric", choices=list(METRICS), default="voice_similarity")
    print(separation(**vars(parser.parse_args())))


if __name__ == "__main__":
    main()
