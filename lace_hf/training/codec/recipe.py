"""The settings of a codec's training run."""

from dataclasses import dataclass, field
from typing import Any

from ...quantization.paper import TABLE_1_ROWS
from ...utils import check_names
from ..recipe import Recipe
from .adversary import GENERATOR_TERMS, AdversaryRecipe
from .crops import CropRecipe

MODEL_TERMS = ("reconstruction_loss", "commitment_loss", "codebook_loss", "quantization_error")
MEL_TERMS = ("mel_loss", "unquantized_mel_loss")


@dataclass
class SamplingRecipe:
    """What is sampled in each step: the compression, and the depth for quantizer dropout.

    Attributes:
        rates: The range of the compression rate, sampled for each layer and item. None keeps the config's options.
        prices: The range of the rate penalty λ, sampled log-uniformly for the whole batch.
        price_share: The fraction of the steps that sample a rate penalty in place of rates.
        depths: The numbers of layers to choose from (quantizer dropout). None means any number from 1 up.
        depth_per_item: Whether each item has its own depth, or the batch shares one.
        every_layer: Whether the layers past the greatest depth still run, so that their codebooks learn in every step.
    """

    rates: list[float] | None = field(default_factory=lambda: [0.25, 1.0])
    prices: list[float] | None = None
    price_share: float = 0.0
    depths: list[int] | None = None
    depth_per_item: bool = True
    every_layer: bool = True

    def __post_init__(self) -> None:
        if self.rates is not None and not (len(self.rates) == 2 and 0 < self.rates[0] <= self.rates[1] <= 1):
            raise ValueError(f"draw.rates must be a range within (0, 1], such as [0.25, 1], not {self.rates}.")
        if not 0 <= self.price_share <= 1:
            raise ValueError(f"draw.price_share must be from 0 to 1, not {self.price_share}.")
        if self.price_share and not (self.prices and len(self.prices) == 2 and 0 < self.prices[0] <= self.prices[1]):
            raise ValueError(f"draw.prices must be a positive range, such as [0.5, 4], not {self.prices}.")
        if self.depths is not None and min(self.depths, default=0) < 1:
            raise ValueError(f"draw.depths must list numbers of at least 1, not {self.depths}.")


@dataclass
class CodecRecipe(Recipe):
    """A codec's recipe.

    Attributes:
        model: What to fine-tune: a LACE codec or a published one, as for `load_codec`. None starts from scratch.
        grow_from: Or a smaller spectral codec, whose weights start the architecture of `config`.
        table_row: A row of the paper's Table I, such as `"dp+lace"` or `"cosine"`. It sets the segmenter, the rate and
            `layerwise`, and uses every layer. A cosine or density model is saved with a calibrated threshold.
        config: Fields of `LaceCodecConfig`. They win over those of `model` and `table_row`.
        freeze: Modules of the backbone that do not learn, by name, such as `encoder` or `codebooks.0`.
        losses: The weight of each term. The commitment and codebook losses are means over the layers.
        final_codebook_decay: If given, the codebooks' decay moves from the config's to this as the learning rate falls.
        matmul_precision: As for `torch.set_float32_matmul_precision`. `"medium"` multiplies in bfloat16 where that is
            faster, also in the quantizer's search and the optimizer, which `mixed_precision` does not reach.
    """

    model: str | None = None
    grow_from: str | None = None
    table_row: str | None = None
    config: dict[str, Any] = field(default_factory=dict)
    data: CropRecipe = field(default_factory=CropRecipe)
    draw: SamplingRecipe = field(default_factory=SamplingRecipe)
    discriminator: AdversaryRecipe = field(default_factory=AdversaryRecipe)
    freeze: list[str] = field(default_factory=list)
    losses: dict[str, float] = field(default_factory=dict)
    final_codebook_decay: float | None = None
    matmul_precision: str = "highest"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.model is not None and self.grow_from is not None:
            raise ValueError("Give model or grow_from, not both.")
        check_names([self.matmul_precision], ("highest", "high", "medium"), "matmul_precision")
        check_names(self.losses, (*MODEL_TERMS, *MEL_TERMS, *GENERATOR_TERMS, "teacher_loss"), "loss")
        if self.table_row is not None:
            check_names([self.table_row], TABLE_1_ROWS, "table_row")
        if not any(self.losses.get(name) for name in (*MODEL_TERMS, *MEL_TERMS, "teacher_loss")):
            raise ValueError("The recipe needs losses, such as reconstruction_loss: 1.")
        adversarial = [name for name in GENERATOR_TERMS if self.losses.get(name)]
        if self.discriminator.name is not None and not adversarial:
            raise ValueError("The codec would not learn from its discriminator. Set losses.adversarial_loss too.")
        if self.discriminator.name is None and adversarial:
            raise ValueError(f"losses.{adversarial[0]} needs a discriminator.name.")
