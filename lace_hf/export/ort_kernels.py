"""ONNX Runtime's fused kernels in a TTS model's decoder. A small step's time grows with its number of nodes."""

import copy
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface

from ..tts.heads import Codewords

_BLOCK = 32
_ATTENTION = "lace_onnx_runtime"


class FixedCache:
    """The `(rows, heads, capacity, size)` keys and values of each layer, which the attention fills in place."""

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.lengths: tuple[torch.Tensor, ...] = ()

    def attend(self, layer: int, heads: int, scale: float, *inputs: torch.Tensor) -> torch.Tensor:
        """Causal attention for the `(rows, positions, heads * size)` queries, keys and values of the new positions."""
        names = f"keys_{layer}", f"values_{layer}"
        output, *updated = _attention(*inputs, *(self.tensors[name] for name in names), *self.lengths, heads, scale)
        self.tensors.update(zip(names, updated, strict=True))
        return output


def fuse(model: Any, codewords: Codewords | None) -> FixedCache:
    """Put the kernels into a model, which after that serves only to be traced, and with no cache of transformers."""
    cache = FixedCache()

    def attention(
        module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, **more: Any
    ) -> Any:
        flat = (each.transpose(1, 2).flatten(2) for each in (query, key, value))
        output = cache.attend(module.layer_idx, query.shape[1], more.get("scaling") or query.shape[-1] ** -0.5, *flat)
        return output.unflatten(-1, (query.shape[1], -1)), None

    AttentionInterface.register(_ATTENTION, attention)
    model.decoder.set_attn_implementation(_ATTENTION)
    if model.decoder.config._attn_implementation != _ATTENTION:
        raise ValueError("its attention is not of the kind that transformers lets us replace.")
    if model.decoder.config.model_type == "gpt_neox":
        for layer in model.decoder.layers:
            if layer.attention.rotary_ndims == layer.attention.head_size:
                layer.attention = _RotaryAttention(layer.attention, cache)
    if codewords is not None:
        # As a child, its weights are traced. As an attribute of the instance, it overrides the method.
        model.codes.stand_in = _Match(codewords.keys)
        vars(model.codes)["match"] = model.codes.stand_in
    return cache


def translations() -> dict[Any, Any]:
    """What these operators are in ONNX Runtime."""
    from onnxscript import evaluator, ir, opset18

    op: Any = opset18

    def call(name: str, count: int, *inputs: Any, **attributes: Any) -> Any:
        tracer: Any = evaluator.default()
        node = ir.node(name, inputs, attributes, domain="com.microsoft", version=1, num_outputs=count)
        tracer.nodes.append(node)
        return node.outputs[0] if count == 1 else tuple(node.outputs)

    def attention(
        q: Any, k: Any, v: Any, keys: Any, values: Any, last: Any, total: Any, heads: int, scale: float
    ) -> Any:
        sizes = {"num_heads": heads, "kv_num_heads": keys.shape[1], "scale": scale}
        return call("GroupQueryAttention", 3, q, k, v, keys, values, last, total, **sizes)

    def rotate(hidden: Any, start: Any, cos: Any, sin: Any) -> Any:
        return call("RotaryEmbedding", 1, hidden, start, cos, sin)

    def gelu(hidden: Any, approximate: str = "none") -> Any:
        return call("Gelu" if approximate == "none" else "FastGelu", 1, hidden)

    def largest(weights: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
        if k < weights.shape[-1]:
            return op.TopK(weights, op.Constant(value_ints=[k]))
        # Only the nucleus asks for all, and for no indices. Its weights are mostly 0, which a graph need not sort.
        last = op.Constant(value_ints=[-1])
        count = op.Cast(op.ReduceMax(op.Reshape(op.ReduceSum(op.Sign(weights), last), last)), to=ir.DataType.INT64)
        values, indices = op.TopK(weights, count)
        padding = op.Concat(op.Constant(value_ints=[0]), op.Sub(op.Constant(value_ints=[k]), count), axis=0)
        return op.Pad(values, padding, None, last), indices

    def triangle(size: int, diagonal: int) -> Any:
        return op.Constant(value=ir.tensor(torch.ones(1, size, size).triu(diagonal).numpy()))

    def cumsum(values: Any, dim: int, dtype: Any = None) -> Any:
        *rows, size = values.shape
        if size % _BLOCK or dim not in (-1, len(rows)):
            return op.CumSum(values, op.Constant(value_int=dim))
        # CumSum adds one number at a time. Triangles of ones add within blocks, and then across them. With three axes,
        # they are not taken for weights to quantize.
        within = triangle(_BLOCK, diagonal=0)
        across = triangle(size // _BLOCK, diagonal=1)
        blocks = op.Reshape(values, op.Constant(value_ints=[1, -1, _BLOCK]))
        last = op.Constant(value_ints=[-1])
        sums = op.Reshape(op.ReduceSum(blocks, last), op.Constant(value_ints=[1, -1, size // _BLOCK]))
        before = op.Reshape(op.MatMul(sums, across), op.Constant(value_ints=[1, -1, 1]))
        return op.Reshape(op.Add(op.MatMul(blocks, within), before), op.Constant(value_ints=[*rows, size]))

    own = torch.ops.lace_hf
    aten = torch.ops.aten
    return {
        own.attention.default: attention,
        own.rotate.default: rotate,
        aten.gelu.default: gelu,
        aten.topk.default: largest,
        aten.cumsum.default: cumsum,
    }


class _RotaryAttention(nn.Module):
    """A `GPTNeoXAttention`, with its projection split so that one kernel rotates the queries and the keys."""

    def __init__(self, original: Any, cache: FixedCache) -> None:
        super().__init__()
        self.cache = cache
        self.dense = original.dense
        self.layer = original.layer_idx
        self.scale = original.scaling
        self.heads = original.config.num_attention_heads
        whole = original.query_key_value
        self.rotated = copy.deepcopy(whole)
        self.values = copy.deepcopy(whole)
        for name, parameter in whole.named_parameters():
            queries, keys, values = (
                each.flatten(0, 1) for each in parameter.unflatten(0, (self.heads, 3, -1)).unbind(1)
            )
            setattr(self.rotated, name, nn.Parameter(torch.cat([queries, keys])))
            setattr(self.values, name, nn.Parameter(values.clone()))

    def forward(self, hidden: torch.Tensor, position_embeddings: tuple[torch.Tensor, ...], **_: Any) -> Any:
        # The kernel's table holds just the new positions, and the half of each row that is not a repeat.
        cos, sin = (each[0, :, : each.shape[-1] // 2] for each in position_embeddings)
        queries, keys = _rotate(self.rotated(hidden), torch.zeros(1, dtype=torch.long), cos, sin).chunk(2, -1)
        attended = self.cache.attend(self.layer, self.heads, self.scale, queries, keys, self.values(hidden))
        return self.dense(attended), None


class _Match(nn.Module):
    """Stands in for `TiedCodes.match`. ONNX Runtime packs and quantizes only constant matrices of two axes.

    The last three terms are large and cancel, so they stay apart, in float32.
    """

    def __init__(self, keys: torch.Tensor) -> None:
        super().__init__()
        self.codewords = nn.ParameterList(each[:, :-3].T.contiguous() for each in keys)
        self.terms = nn.Parameter(keys[..., -3:].mT.contiguous())

    def forward(self, queries: torch.Tensor, keys: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        products = [each @ matrix for each, matrix in zip(queries[..., :-3].split(1), self.codewords, strict=True)]
        return torch.cat(products) + queries[..., -3:] @ self.terms + bias


@torch.library.custom_op("lace_hf::attention", mutates_args=())
def _attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    last: torch.Tensor,
    total: torch.Tensor,
    heads: int,
    scale: float,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    raise NotImplementedError("This operator runs only in ONNX.")


@torch.library.custom_op("lace_hf::rotate", mutates_args=())
def _rotate(hidden: torch.Tensor, start: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    raise NotImplementedError("This operator runs only in ONNX.")


_attention.register_fake(
    lambda q, k, v, keys, values, *_: tuple(each.new_empty(each.shape) for each in (q, keys, values))
)
_rotate.register_fake(lambda hidden, *_: hidden.new_empty(hidden.shape))
