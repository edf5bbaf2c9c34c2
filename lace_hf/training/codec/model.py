"""What a codec's run starts from: a new, a saved or a grown model, and its discriminator."""

import torch
from torch import nn

from ...backbones.espnet import read_part
from ...backbones.spectral.backbone import SpectralBackbone
from ...codec.configuration_lace_codec import LaceCodecConfig
from ...codec.modeling_lace_codec import LaceCodecModel
from ...hub.bundled import BUNDLED_CODECS
from ...hub.source import Source
from ...quantization.codebooks import EuclideanCodebook
from ...quantization.options import OPTION_NAMES, SIMILARITY_SEGMENTERS
from ...quantization.paper import TABLE_1_ROWS
from ...quantization.resolution import VBR_FIELDS, Fields, replaced_by
from ...utils import check_names
from ..record import Revisions, last_model
from .adversary import Adversary
from .recipe import CodecRecipe


def build_codec(recipe: CodecRecipe, revisions: Revisions) -> LaceCodecModel:
    """The codec that the recipe describes, before its first step."""
    start = recipe.model or recipe.grow_from
    codec = None if start is None else revisions.codec(start)
    before = LaceCodecConfig() if codec is None else codec.config
    config = _changed_config(before, recipe)
    if codec is None:
        return LaceCodecModel(config)
    config.base_model = codec.origin.partition("@")[0] or config.base_model
    if recipe.grow_from is not None:
        config.token_fingerprints = None
        larger = LaceCodecModel(config)
        grow(codec, larger)
        return larger
    if any(getattr(config, name) != getattr(before, name) for name in ("geometry", "backbone_type", "backbone_config")):
        raise ValueError("config changes the architecture of model. To train from scratch, set model=null.")
    codec.config = config
    return codec


def freeze(codec: LaceCodecModel, names: list[str]) -> None:
    """Keep these modules of the backbone from learning, by gradient or by moving average."""
    modules = dict(codec.backbone.named_modules())
    check_names(names, [name for name in modules if name and name.count(".") < 2], "module to freeze")
    for name in names:
        for module in modules[name].requires_grad_(False).modules():
            if isinstance(module, EuclideanCodebook):
                module.is_frozen = True
            elif isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                module.momentum = 0
    if not any(weight.requires_grad for weight in codec.parameters()):
        raise ValueError("freeze leaves no weight to train.")


def build_adversary(recipe: CodecRecipe, revisions: Revisions) -> Adversary:
    """The discriminator, with the weights of an ESPnet checkpoint where the recipe starts from one."""
    published = {}
    if recipe.model is not None and recipe.model not in BUNDLED_CODECS:
        source = Source.named(revisions.get(recipe.model, recipe.model))
        if not source.has("config.json"):
            published = read_part(source, "discriminator")
    adversary = Adversary(recipe.discriminator, recipe.seed, published)
    if adversary.is_pretrained:
        print(f"The discriminator is from {recipe.model}.")
    else:
        print(f"The discriminator is new, and warms up for {adversary.warmup_steps} steps.")
    return adversary


@torch.no_grad()
def grow(smaller: LaceCodecModel, larger: LaceCodecModel) -> None:
    """Put the weights of `smaller` into the fresh model `larger`, which then codes much as `smaller` does.

    Fresh blocks are the identity. The old channels take nothing from the new ones, and new outputs start at zero.
    """
    old = smaller.backbone
    new = larger.backbone
    if not (isinstance(old, SpectralBackbone) and isinstance(new, SpectralBackbone)):
        raise ValueError("grow_from needs spectral backbones.")
    if smaller.config.geometry != larger.config.geometry or old.stft != new.stft:
        raise ValueError("config must keep the frames, spectra and codebooks of grow_from.")
    new.codebooks.load_state_dict(old.codebooks.state_dict())
    for source, target in ((old.encoder, new.encoder), (old.decoder, new.decoder)):
        if len(source) > len(target):
            raise ValueError("config has fewer layers than grow_from.")
        for parameter in target[-1].parameters():
            parameter.zero_()
        for layers in [*zip(source[:-1], target, strict=False), (source[-1], target[-1])]:
            _copy_corners(*layers)


def _changed_config(before: LaceCodecConfig, recipe: CodecRecipe) -> LaceCodecConfig:
    """`before` under the recipe's table row, then under its `config`, and then under the run's recorded options."""
    changes = dict(recipe.config)
    if recipe.table_row is not None:
        every_layer = {"num_quantizers": changes.get("num_codebooks", before.num_codebooks)}
        row = TABLE_1_ROWS[recipe.table_row] | every_layer
        changes = {name: row[name] for name in row.keys() - replaced_by(changes)} | changes
    recorded = _recorded_options(recipe)
    config = before.changed(**{name: value for name, value in changes.items() if name not in recorded})
    vars(config).update(recorded)
    return config


def _recorded_options(recipe: CodecRecipe) -> Fields:
    """Those of the last checkpoint, as an earlier release may have meant other options by the same recipe."""
    last = last_model(recipe.output_dir)
    if last is None:
        return {}
    config = LaceCodecConfig.from_pretrained(last)
    # Such a row's threshold was calibrated for the saved model, and is not what the run trains with.
    if recipe.table_row and config.segmenter in SIMILARITY_SEGMENTERS:
        return {}
    return {name: getattr(config, name) for name in (*OPTION_NAMES, *VBR_FIELDS)}


def _copy_corners(source: nn.Module, target: nn.Module) -> None:
    for old, new in zip(source.parameters(), target.parameters(), strict=True):
        if any(before > after for before, after in zip(old.shape, new.shape, strict=True)):
            raise ValueError("config has narrower layers than grow_from.")
        new[: len(old)] = 0
        new[tuple(map(slice, old.shape))] = old
