"""`hold_token`: repeating a layer's last code has a logit of its own."""

import torch
from torch import nn

from ..configuration_lace_tts import LaceTTSConfig
from .base import Aid


class HoldHead(Aid, nn.Linear):
    """Predicts a logit for each layer, and adds it to that of the code which the layer has just had.

    A hold then needs no choice of its own in sampling, and a code is held the longer the better it fits.
    """

    def __init__(self, config: LaceTTSConfig) -> None:
        super().__init__(config.hidden_size, config.codec_config.options().num_quantizers)

    def predict(self, hidden: torch.Tensor, codes: torch.Tensor, code_logits: torch.Tensor) -> dict[str, torch.Tensor]:
        end, previous = code_logits.shape[-1] - 1, codes[..., -hidden.shape[1] :, None].transpose(0, 1)
        holds = self(hidden).permute(2, 0, 1)[..., None].to(code_logits.dtype) * (previous < end)
        by_layer = code_logits.permute(2, 0, 1, 3).scatter_add(-1, previous.clamp(max=end), holds)
        return {"codes": by_layer.permute(1, 2, 0, 3)}
