"""A clip through a streaming encoder and decoder."""

from typing import Any

import numpy as np
import torch

from lace_hf import LaceCodecModel, LaceTokens


def round_trip(
    codec: LaceCodecModel, clip: torch.Tensor, chunk_seconds: float, **options: Any
) -> tuple[list[LaceTokens], np.ndarray]:
    """Each chunk's tokens, and the audio that they decode to."""
    encoder, decoder = codec.live_encoder(chunk_seconds, **options), codec.live_decoder()
    chunks = encoder.push(clip) + encoder.flush()
    pieces = [decoder.push(chunk) for chunk in chunks]
    return chunks, torch.cat([*pieces, decoder.flush()]).numpy()
