"""Which model a codec is: hashes of its weights, and where others can get it.

Its *fingerprint* names what tokens mean, so it decides which files and token sets the model can decode. Its *digests*
tell whether it would make the same tokens, or the same audio, again.
"""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, astuple
from functools import cached_property
from typing import Any

import torch
from torch import nn

from ..backbones import Backbone
from ..migrations import fingerprints_from_0_1, options_as_in_0_2
from ..quantization.options import Options
from .configuration_lace_codec import LaceCodecConfig

VBR_VERSION = 2
"""Stored with what `vbr` made. It rises when the same options merge other frames. Version 1 could erase quiet sound."""

# A model keeps its names when it is cast to any of these.
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_FINGERPRINT_BYTES = 12
_DIGEST_DIGITS = 8


def coding_of(options: Options, aligned: bool, chunk_seconds: float | None, channels: int) -> str:
    """A short name for all that decides flat ids apart from the codec. Each row of a token set has it."""
    fields = json.loads(json.dumps([asdict(options), aligned, chunk_seconds, channels]), parse_int=float)
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:_DIGEST_DIGITS]


class CodecIdentity:
    """A part of `LaceCodecModel`. Each name follows the weights, and is hashed only when they change."""

    config: LaceCodecConfig
    backbone: Backbone
    _origin: tuple[str, frozenset[tuple[int, ...]]] = ("", frozenset())

    @property
    def origin(self) -> str:
        """Where others can get this model: a bundled name or `owner/name@commit`. Empty for a local or changed one."""
        name, as_loaded = self._origin
        return name if name and _checksums(self._weights()) in as_loaded else ""

    @origin.setter
    def origin(self, name: str) -> None:
        self._origin = name, frozenset(_checksums(self._weights(), dtype) for dtype in _DTYPES if name)

    def fingerprint(self) -> str:
        """24 hexadecimal digits that name what tokens mean: the codebooks in order, and the geometry.

        Models that share it can decode each other's files and token sets, even if their decoders differ.
        """
        return self.fingerprints()[0]

    def fingerprints(self) -> list[str]:
        """`fingerprint`, and then the other names of the same tokens: in half precision, and in older files."""
        if self.config.fingerprints:
            self.record_fingerprint()
        current = self._cached_hash("fingerprint", astuple(self.config.geometry), token_weights(self.backbone))
        saved = self.config.token_fingerprints or []
        return saved if current in saved else [current]

    def record_fingerprint(self) -> None:
        """Note the tokens' names in the config, so that they survive a change of dtype or decoder. Saving does this."""
        config = self.config
        current = [_hash(astuple(config.geometry), token_weights(self.backbone), dtype) for dtype in _DTYPES]
        saved = config.token_fingerprints or []
        names = saved + current if current[0] in saved else current
        if config.fingerprints:
            names = fingerprints_from_0_1(config.fingerprints, version1_fingerprint(self.backbone)) + names
        config.token_fingerprints = list(dict.fromkeys(names))
        config.fingerprints = None

    def encoding_digest(self) -> str:
        """A short hash of what decides the tokens: all the weights, and the settings that encoding reads."""
        backbone_config = dict(self.config.backbone_config or {})
        backbone_config.pop("phase_iterations", None)
        return self._digest("encoding", backbone_config)

    def decoding_digest(self) -> str:
        """The same with all the backbone's settings. With `texture`, that decides the audio."""
        return self._digest("decoding", self.config.backbone_config)

    def _digest(self, name: str, backbone_config: dict[str, Any] | None) -> str:
        config = self.config
        options = options_as_in_0_2(asdict(config.options(vbr=False)))
        settings = config.backbone_type, backbone_config, config.window_frames, config.context_frames, options
        return self._cached_hash(name, settings, self._weights())[:_DIGEST_DIGITS]

    def _cached_hash(self, name: str, settings: object, tensors: Sequence[torch.Tensor]) -> str:
        """`_hash` of these, which is kept under its name until one of them changes."""
        # torch counts most changes in place, but not those through `.data` or NumPy. The sums see those.
        counters = [None if tensor.is_inference() else tensor._version for tensor in tensors]
        key = (repr(settings), [tensor.data_ptr() for tensor in tensors], counters, _checksums(tensors))
        if name not in self._hashes or self._hashes[name][0] != key:
            self._hashes[name] = key, _hash(settings, tensors)
        return self._hashes[name][1]

    @cached_property
    def _hashes(self) -> dict[str, tuple[object, str]]:
        return {}

    def _weights(self) -> list[torch.Tensor]:
        return list(self.backbone.state_dict().values())


def version1_fingerprint(backbone: Backbone) -> str:
    """The name that .lace files of version 1 have for a model. It covers the decoder too, and ignores order."""
    codebooks = (tensor for name, tensor in backbone.codebooks.state_dict().items() if not name.endswith(".usage"))
    return _join(sorted(_tensor_hashes([*backbone.decoder_module().parameters(), *codebooks])))


def weights_digest(model: nn.Module) -> str:
    """A hash of the values of any model, a TTS model too. Results carry it, so that a card can tell whose they are."""
    return _join(sorted(_tensor_hashes(model.state_dict().values())))


def token_weights(backbone: Backbone) -> list[torch.Tensor]:
    """What gives tokens their meaning: each stack's projections and codebooks, in order."""
    stacks = backbone.quantizer.stacks
    parts = (part for stack in stacks for part in (stack.project_in, *stack.codebooks, stack.project_out))
    states = (part.state_dict() for part in parts if isinstance(part, nn.Module))
    return [tensor for state in states for name, tensor in state.items() if name != "usage"]


def _hash(settings: object, tensors: Iterable[torch.Tensor], rounded_to: torch.dtype = torch.float32) -> str:
    """A hash of anything that JSON can hold, and then of these tensors' values in order."""
    return _join([json.dumps(settings, sort_keys=True).encode(), *_tensor_hashes(tensors, rounded_to)])


def _checksums(tensors: Iterable[torch.Tensor], rounded_to: torch.dtype = torch.float32) -> tuple[int, ...]:
    """The sum of each tensor's bits as float32. It takes a small part of a hash's time, on any device."""
    sums = [tensor.detach().to(rounded_to).float().view(torch.int32).sum(dtype=torch.int32) for tensor in tensors]
    return tuple(torch.stack([each.to(sums[0].device) for each in sums]).tolist())


def _tensor_hashes(tensors: Iterable[torch.Tensor], rounded_to: torch.dtype = torch.float32) -> list[bytes]:
    values = (tensor.detach().to(rounded_to).float().cpu().numpy().astype("<f4", order="C") for tensor in tensors)
    return [hashlib.sha256(array.data).digest() for array in values]


def _join(parts: list[bytes]) -> str:
    return hashlib.sha256(b"".join(parts)).digest()[:_FINGERPRINT_BYTES].hex()
