"""Which model a codec is: the names of its tokens, and where others can get it."""

from dataclasses import asdict, astuple
from functools import cached_property
from typing import Any

import torch

from ..backbones import Backbone
from ..quantization.options import BITRATE_NAMES
from .configuration_lace_codec import LaceCodecConfig
from .fingerprint import DTYPES, CachedDigest, checksums, first_fingerprint, token_digest, token_weights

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
