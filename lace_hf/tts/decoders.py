"""The transformers decoder inside the TTS model: the paper's, or that of any pretrained causal language model."""

import copy
import inspect
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional as F
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    GPTNeoXConfig,
    PreTrainedConfig,
    PreTrainedModel,
)

from ..hub.source import Source
from ..hub.weights import own_fields

_DROPOUT = re.compile(r"((attention|hidden|residual|activation)_)?dropout|(attn|embd|resid)_pdrop")
FEW_ROWS = 4
# For a smaller matrix, the calls that turn the product round cost more than they save.
_LEAST_WEIGHTS = 2**16


def paper_decoder_config(vocab_size: int) -> GPTNeoXConfig:
    """GPT-NeoX is the plain transformer among transformers' decoders: LayerNorm, a GELU MLP and dropout."""
    return GPTNeoXConfig(
        vocab_size=vocab_size,
        hidden_size=1024,
        num_hidden_layers=24,
        num_attention_heads=16,
        intermediate_size=4096,
        attention_dropout=0.1,
        hidden_dropout=0.1,
        use_parallel_residual=False,
        rope_parameters={"rope_type": "default", "rope_theta": 10_000.0, "partial_rotary_factor": 1.0},
    )


def decoder_config_from(saved: Mapping[str, Any]) -> PreTrainedConfig:
    """A config from its class's own fields and any numbers. Others, such as `attn_implementation`, can fetch code."""
    kind = type(AutoConfig.for_model(saved.get("model_type", GPTNeoXConfig.model_type)))
    if kind not in MODEL_FOR_CAUSAL_LM_MAPPING or kind.sub_configs:
        raise ValueError(f"{kind.model_type} cannot be the decoder. Choose a causal language model of text alone.")
    fields = own_fields(kind)
    return kind(**{name: value for name, value in saved.items() if name in fields or isinstance(value, int | float)})


def dropout_fields(config: PreTrainedConfig) -> list[str]:
    """The names that this kind of decoder has for its dropouts."""
    return list(filter(_DROPOUT.fullmatch, own_fields(type(config))))


def max_positions(config: PreTrainedConfig) -> int | None:
    """The longest sequence, if the decoder has a table of positions. Rotary positions have no end."""
    return None if getattr(config, "rope_parameters", None) else getattr(config, "max_position_embeddings", None)


def speed_up_linear_layers(model: Any) -> None:
    """Make the large linear layers of a TTS model's step `FewRowsLinear`, if it has the paper's kind of decoder."""
    # Other decoders may need a layer's result to be contiguous.
    if model.decoder.config.model_type != "gpt_neox":
        return
    for module in [*model.decoder.modules(), *model.codes.modules()]:
        if type(module) is nn.Linear and module.weight.numel() >= _LEAST_WEIGHTS:
            module.__class__ = FewRowsLinear


class FewRowsLinear(nn.Linear):
    """A CPU multiplies a few rows, such as the two of guidance, up to twice as fast with the weights on the left."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight = self.weight
        # A quantized or sharded weight has a product of its own.
        is_plain = type(weight) is nn.Parameter and weight.is_cpu and weight.dtype == torch.float32
        if self.training or not is_plain or torch.compiler.is_exporting():
            return F.linear(input, weight, self.bias)
        rows = input.flatten(0, -2)
        if not 1 < rows.shape[0] <= FEW_ROWS:
            return F.linear(input, weight, self.bias)
        product = torch.mm(weight, rows.contiguous().t()).t().view(*input.shape[:-1], -1)
        # The compiler would carry this layout on through the attention, where it cannot use vectors.
        if torch.compiler.is_compiling():
            product = product.contiguous()
        bias = self.bias
        return product if bias is None else product + bias


class Keywords(NamedTuple):
    """How a decoder takes its inputs. It would swallow a keyword that it does not know, and give wrong results."""

    cache: str
    has_positions: bool

    @classmethod
    def of(cls, decoder: PreTrainedModel) -> "Keywords":
        """transformers has renamed the cache's keyword since 5.17."""
        names = inspect.signature(decoder.forward).parameters
        cache = next((name for name in ("cache", "past_key_values") if name in names), None)
        has_attention = hasattr(decoder.config, "num_attention_heads")
        if cache is None or not has_attention or "inputs_embeds" not in names or decoder.config.is_encoder_decoder:
            raise ValueError(
                f"{type(decoder).__name__} cannot be the decoder, as it takes no embeddings or keeps no attention "
                "cache. Choose a transformer, such as Llama, Qwen or GPT-2."
            )
        return cls(cache, "position_ids" in names)


class PretrainedDecoder(NamedTuple):
    """The decoder of a causal language model, and its Hub id and licence if it has them."""

    model: PreTrainedModel
    name: str | None
    license: str | None
    license_terms: dict[str, str] | None

    @classmethod
    def load(cls, decoder: str | os.PathLike[str] | PreTrainedModel) -> "PretrainedDecoder":
        """From a model, a folder, or a Hub id with an optional `@revision`. No code of the model's runs."""
        if isinstance(decoder, PreTrainedModel):
            model = decoder
            name = decoder.name_or_path or ""
            is_on_hub = name.count("/") == 1 and not Path(name).exists()
            source = Source(repo_id=name) if is_on_hub else Source(folder=Path(name))
        else:
            source = Source.named(decoder)
            folder = source.transformers_folder()
            model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, trust_remote_code=False)
        # A model that also sees or hears has its language model further inside.
        layers: Any = model.get_decoder() if model.config.get_text_config() is not model.config else model.base_model
        if not model.name_or_path:
            return cls(layers, None, None, None)
        return cls(layers, source.repo_id, source.license(), source.license_terms())

    def config(self, vocab_size: int) -> PreTrainedConfig:
        """Its config, with phonemes in place of its text tokens."""
        config = copy.deepcopy(self.model.config)
        config.update({"vocab_size": vocab_size} | dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"]))
        return decoder_config_from(config.to_dict())

    def copy_into(self, decoder: PreTrainedModel) -> None:
        """Give a decoder of that config all the weights but the text's embeddings."""
        own = decoder.state_dict(keep_vars=True)
        phonemes = decoder.get_input_embeddings().weight
        decoder.load_state_dict(self.model.state_dict() | {name: own[name] for name in own if own[name] is phonemes})
