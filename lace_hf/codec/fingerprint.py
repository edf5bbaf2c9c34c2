"""Which model a codec is: hashes of its weights, and where others can get it."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, astuple
from functools import cached_property
from typing import Any

import torch
from torch import nn

from ..backbones import Backbone, Geometry
from ..quantization.options import BITRATE_NAMES
from .configuration_lace_codec import LaceCodecConfig

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
"""A model keeps its names when it is cast to any of these."""

_BYTES = 12


def token_weights(backbone: Backbone) -> list[torch.Tensor]:
    """What gives tokens their meaning: each stack's projections and codebooks, in order."""
    stacks = backbone.quantizer.stacks
    parts = (part for stack in stacks for part in (stack.project_in, *stack.codebooks, stack.project_out))
    states = (part.state_dict() for part in parts if isinstance(part, nn.Module))
    return [tensor for state in states for name, tensor in state.items() if name != "usage"]


def token_digest(backbone: Backbone, geometry: Geometry, rounded_to: torch.dtype = torch.float32) -> str:
    """The hash that docs/reference/format.md calls the fingerprint, in hexadecimal."""
    return ordered_digest(astuple(geometry), token_weights(backbone), rounded_to)


def ordered_digest(settings: object, tensors: Iterable[torch.Tensor], rounded_to: torch.dtype = torch.float32) -> str:
    """A hash of anything that JSON can hold, and then of these tensors' values in order."""
    return _join([json.dumps(settings, sort_keys=True).encode(), *_hashes(tensors, rounded_to)])


def first_fingerprint(backbone: Backbone) -> str:
    """The name that .lace files of version 1 have for a model. It covers the decoder too, and ignores order."""
    codebooks = (tensor for name, tensor in backbone.codebooks.state_dict().items() if not name.endswith(".usage"))
    return _join(sorted(_hashes([*backbone.decoder_module().parameters(), *codebooks])))


def weights_digest(model: nn.Module) -> str:
    """A hash of all of a model's values. Results carry it, so that a card can tell whose they are."""
    return _join(sorted(_hashes(model.state_dict().values())))


def checksums(tensors: Iterable[torch.Tensor], rounded_to: torch.dtype = torch.float32) -> tuple[int, ...]:
    """The sum of each tensor's bits as float32. It takes a small part of a hash's time, on any device."""
    sums = [tensor.detach().to(rounded_to).float().view(torch.int32).sum(dtype=torch.int32) for tensor in tensors]
    return tuple(torch.stack([each.to(sums[0].device) for each in sums]).tolist())


class CachedDigest:
    """Keeps a hash until one of its tensors, or its settings, change."""

    def __init__(self) -> None:
        self._key: object = None
        self._digest = ""

    def __call__(self, settings: object, tensors: Sequence[torch.Tensor]) -> str:
        """`ordered_digest` of these."""
        # torch counts most changes in place, but not those through `.data` or NumPy. The sums see those.
        counters = [None if tensor.is_inference() else tensor._version for tensor in tensors]
        key = (repr(settings), [tensor.data_ptr() for tensor in tensors], counters, checksums(tensors))
        if key != self._key:
            self._key, self._digest = key, ordered_digest(settings, tensors)
        return self._digest


def _hashes(tensors: Iterable[torch.Tensor], rounded_to: torch.dtype = torch.float32) -> list[bytes]:
    values = (tensor.detach().to(rounded_to).float().cpu().numpy().astype("<f4", order="C") for tensor in tensors)
    return [hashlib.sha256(array.data).digest() for array in values]


def _join(parts: list[bytes]) -> str:
    return hashlib.sha256(b"".join(parts)).digest()[:_BYTES].hex()


VBR_VERSION = 2
"""Stored with what `vbr` made. It rises when the same options merge other frames. Version 1 could erase quiet sound."""

_DIGEST_DIGITS = 8


class CodecIdentity:
    """A part of `LaceCodecModel`. Each name follows the weights, and is hashed only when they change."""

    config: LaceCodecConfig
    backbone: Backbone
    _origin: tuple[str, frozenset[tuple[int, ...]]] = ("", frozenset())

    @property
    def origin(self) -> str:
        """Where others can get this model: a bundled name or `owner/name@commit`. Empty for a local or changed one."""
        name, as_loaded = self._origin
        return name if name and checksums(self._weights()) in as_loaded else ""

    @origin.setter
    def origin(self, name: str) -> None:
        self._origin = name, frozenset(checksums(self._weights(), dtype) for dtype in DTYPES if name)

    def fingerprint(self) -> str:
        """24 hexadecimal digits that name what tokens mean: the codebooks in order, and the geometry.

        Models that share it can decode each other's files and token sets, even if their decoders differ.
        """
        return self.fingerprints()[0]

    def fingerprints(self) -> list[str]:
        """`fingerprint`, and then the other names of the same tokens: in half precision, and in older files."""
        if self.config.fingerprints:
            self.record_fingerprint()
        current = self._token_digest(astuple(self.config.geometry), token_weights(self.backbone))
        return saved if current in (saved := self.config.token_fingerprints or []) else [current]

    def record_fingerprint(self) -> None:
        """Note the tokens' names in the config, so that they survive a change of dtype or decoder. Saving does this."""
        config = self.config
        current = [token_digest(self.backbone, config.geometry, dtype) for dtype in DTYPES]
        saved = config.token_fingerprints if current[0] in (config.token_fingerprints or []) else None
        older = (
            config.fingerprints
            if config.fingerprints and first_fingerprint(self.backbone) in config.fingerprints
            else []
        )
        config.token_fingerprints, config.fingerprints = list(dict.fromkeys(older + (saved or []) + current)), None

    def encoding_digest(self) -> str:
        """A short hash of what decides the tokens: all the weights, and the settings that encoding reads."""
        backbone_config = dict(self.config.backbone_config or {})
        backbone_config.pop("phase_iterations", None)
        return self._encoding_digest(self._settings(backbone_config), self._weights())[:_DIGEST_DIGITS]

    def decoding_digest(self) -> str:
        """The same with all the backbone's settings. With `texture`, that decides the audio."""
        return self._decoding_digest(self._settings(self.config.backbone_config), self._weights())[:_DIGEST_DIGITS]

    def _settings(self, backbone_config: dict[str, Any] | None) -> tuple[object, ...]:
        config = self.config
        options = asdict(config.options(vbr=False))
        # Files store this hash, so the options keep the form that they had in 0.2.
        _, rate, penalty, *_ = map(options.pop, (*BITRATE_NAMES, "vbr", "normalize"))
        options |= {name: value for name, value in [("compression_rate", rate), ("threshold", penalty)] if value}
        return config.backbone_type, backbone_config, config.window_frames, config.context_frames, options

    @cached_property
    def _token_digest(self) -> CachedDigest:
        return CachedDigest()

    @cached_property
    def _encoding_digest(self) -> CachedDigest:
        return CachedDigest()

    @cached_property
    def _decoding_digest(self) -> CachedDigest:
        return CachedDigest()

    def _weights(self) -> list[torch.Tensor]:
        return list(self.backbone.state_dict().values())
