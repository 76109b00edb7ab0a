"""Inserting the `Requantize` nodes that a model needs in INT8."""

from collections.abc import Set
from dataclasses import replace
from typing import Any, cast

from fyolo.model.graph import DType, Graph, Op
from fyolo.model.model import Model
from fyolo.model.ops import Conv, Requantize


def insert_requantization(model: Model, float_indices: Set[int] = frozenset()) -> Model:
    """Return the uncalibrated `model` with the tensors `float_indices` in float32, and so the nodes that read them.

    A convolution that produces such a tensor still runs in integers. The image, whose range is fixed, is requantized
    where it is concatenated with a layer's output. The fp32 results do not change.
    """
    graph = model.graph
    nodes: list[Op] = [graph[0]]
    new_indices = {0: 0}
    dtypes: dict[int, DType] = {0: "uint8"}  # of each new node that `new_indices` names, by its old index
    conversions: dict[tuple[int, DType], int] = {}
    unrounded = {*float_indices, *(index for index, dtype in enumerate(graph.dtypes) if dtype == "float32")}
    image_indices = {0}  # the tensors that consist of the image's values

    def convert_tensor(index: int, dtype: DType, force: bool) -> int:
        if dtype == dtypes[index] and not force:
            return new_indices[index]
        if (index, dtype) not in conversions:
            nodes.append(Requantize((new_indices[index],), dtype))
            conversions[index, dtype] = len(nodes) - 1
        return conversions[index, dtype]

    for index, node in list(enumerate(graph))[1:]:
        reads_float = not unrounded.isdisjoint(node.operands)
        dtype: DType = "float32" if reads_float or (index in unrounded and not isinstance(node, Conv)) else "uint8"
        range_operands = set(node.operands if node.quantization == "shared" else ())
        if range_operands and reads_float:
            unrounded.add(index)
        if range_operands and range_operands <= image_indices:
            image_indices.add(index)
        forced = range_operands & image_indices if index not in image_indices else set()
        converted = () if isinstance(node, Requantize) else node.operands
        inputs = tuple(convert_tensor(x, dtype, x in forced) if x in converted else new_indices[x] for x in node.inputs)
        nodes.append(replace(cast(Any, node), inputs=inputs))
        new_indices[index], dtypes[index] = len(nodes) - 1, node.infer_dtype([dtype])

    weights = {}
    for name, tensor in model.require_weights().items():
        index_text, _, suffix = name.partition(".")
        weights[f"{new_indices[int(index_text)]}.{suffix}"] = tensor
    return model.with_weights(weights, Graph(tuple(nodes), {name: new_indices[i] for name, i in graph.outputs.items()}))
