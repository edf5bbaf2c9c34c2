"""A torch module to an ONNX file."""

import logging
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ..utils import needs_extra

OPSET = 18
# Smaller tensors take no room to speak of, and may be constants that need their precision.
_LEAST_HALVED = 1024
FreeAxes = Mapping[str, Mapping[int, str]]
"""For inputs and outputs by their names, a name for each axis whose size is free."""


def check_extra() -> None:
    """Raise unless graphs can be written and run, before any long work."""
    with needs_extra("onnx"):
        import onnx  # noqa: F401
        import onnxruntime  # noqa: F401
        import onnxscript  # noqa: F401


def write_graph(
    module: nn.Module,
    inputs: Mapping[str, torch.Tensor],
    outputs: Sequence[str],
    free_axes: FreeAxes,
    path: str | os.PathLike[str],
    translations: dict[Any, Any] | None = None,
    float16: bool = False,
) -> None:
    """Trace `module(*inputs.values())`, which gives a tuple of tensors with the names in `outputs`.

    A free axis needs a size of 2 or more in `inputs`, as torch would take a 0 or a 1 for a constant.
    `translations` are onnxscript functions for operators that the exporter does not know. With `float16`, the weights
    are stored so, and a runtime widens them when it loads the graph.
    """
    check_extra()
    from onnxscript import ir, optimizer

    shapes = tuple(dict.fromkeys(free_axes.get(name, ()), torch.export.Dim.DYNAMIC) for name in inputs)
    with torch.no_grad(), quiet():
        program: Any = torch.onnx.export(
            _Flat(module).eval(),
            (tuple(inputs.values()),),
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_shapes=(shapes,),
            opset_version=OPSET,
            dynamo=True,
            custom_translation_table=translations,
            # Its rewrites take a constant of 1e-8 or less for 0, and so drop what guards a division or a logarithm.
            optimize=False,
            verbose=False,
        )
        optimizer.fold_constants(program.model)
        optimizer.remove_unused_nodes(program.model)
    graph = program.model.graph
    for value in (*graph.inputs, *graph.outputs):
        names = free_axes.get(value.name, {})
        value.shape = ir.Shape([names.get(axis, size) for axis, size in enumerate(value.shape)])
    if float16:
        _halve_weights(graph)
    # Each node has a stack trace, with the paths of this machine.
    for node in ir.traversal.RecursiveGraphIterator(graph):
        node.metadata_props.clear()
    graph.metadata_props.clear()
    program.save(path)


def _halve_weights(graph: Any) -> None:
    from onnxscript import ir

    for weight in list(graph.initializers.values()):
        if weight.dtype == ir.DataType.FLOAT and weight.const_value.size >= _LEAST_HALVED:
            half = ir.val(f"{weight.name}.half", const_value=ir.tensor(weight.const_value.numpy().astype("float16")))
            cast = ir.node("Cast", [half], {"to": ir.DataType.FLOAT})
            graph.insert_before(graph[0], cast)
            weight.replace_all_uses_with(cast.outputs[0])
            del graph.initializers[weight.name]
            graph.register_initializer(half)


class _Flat(nn.Module):
    """Takes the inputs as one tuple, so that their free axes are given alike whatever the module's signature."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        # An input that is an output too would get the output's name, and lose its own.
        input_ids = set(map(id, inputs))
        return tuple(each.clone() if id(each) in input_ids else each for each in self.module(*inputs))


@contextmanager
def quiet() -> Iterator[None]:
    """The exporter and the quantizer warn of their insides, and of packages we do not use. Their result is checked."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
