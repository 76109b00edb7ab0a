"""The graph that every back end reads, and the interface of its ops. A node's index also identifies its tensor."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fyolo.errors import ModelError
from fyolo.model.activations import ActivationName
from fyolo.model.math_ops import Array

Size = tuple[int, int]  # height, width
DType = Literal["uint8", "float32"]  # of a tensor in INT8 precision; in fp32 precision every tensor is float32
ChannelIds = NDArray[np.int64]
ChannelMask = NDArray[np.bool_]

MAX_NODES = 2_000
MAX_SIDE = 4_096
MAX_CHANNELS = 16_384
MAX_WINDOW = 31
MAX_ELEMENTS = 1 << 28


class Shape(NamedTuple):
    height: int
    width: int
    channels: int


@dataclass(frozen=True)
class Window:
    """A square sliding window. The input has `pad_begin` pixels of padding at the top and left, `pad_end` opposite."""

    size: int = 1
    stride: int = 1
    pad_begin: int = 0
    pad_end: int = 0
    dilation: int = 1

    def __str__(self) -> str:
        return f"{self.size}x{self.size}/{self.stride}" + f" dilation {self.dilation}" * (self.dilation > 1)

    @property
    def extent(self) -> int:
        """The number of input pixels from the first tap to the last, inclusive."""
        return (self.size - 1) * self.dilation + 1

    def get_output_size(self, input_size: int) -> int:
        return (input_size + self.pad_begin + self.pad_end - self.extent) // self.stride + 1

    def infer_shape(self, input_shape: Shape, out_channels: int) -> Shape:
        if not (1 <= self.size <= MAX_WINDOW and 1 <= self.stride <= MAX_WINDOW):
            raise ModelError(f"size={self.size} and stride={self.stride} must be from 1 to {MAX_WINDOW}")
        if self.dilation < 1 or self.extent > MAX_WINDOW:
            raise ModelError(f"dilation={self.dilation} must be positive and span at most {MAX_WINDOW} pixels")
        if not (0 <= self.pad_begin < self.extent and 0 <= self.pad_end < self.extent):
            raise ModelError(f"padding {self.pad_begin} and {self.pad_end} must be in [0, size={self.extent})")
        return Shape(self.get_output_size(input_shape.height), self.get_output_size(input_shape.width), out_channels)


class Op(ABC):
    """The specification of an op. Each subclass in `ops.py` is a frozen dataclass, and its instances are nodes.

    Whatever a pass could silently get wrong has no default: a subclass must state it.
    """

    op: str  # the name in model files and error messages
    inputs: tuple[int, ...]
    activation: ActivationName = "linear"  # applied to the result; an op that has one declares it as a field

    #: In INT8, "shared" ops only select among their operands' values, and so keep their quantization parameters.
    #: "own" ops compute new values, which are rounded to the output's calibrated range.
    quantization: ClassVar[Literal["shared", "own"]]
    #: Whether multiplying input channels by a > 0 multiplies by a the output channels that `map_channels` ties to them.
    is_scale_equivariant: ClassVar[bool]

    @property
    def operands(self) -> tuple[int, ...]:
        """The inputs whose values the node reads."""
        return self.inputs

    @abstractmethod
    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        """Return the output shape. Raise `ModelError` if the fields or `input_shapes` are invalid."""

    @abstractmethod
    def run_reference(self, operands: Sequence[Array], output_shape: Shape) -> Array:
        """Return the (height, width, channels) result before the activation, in NumPy."""

    def run_quantized(self, operands: Sequence[Array], scales: Sequence[np.float32], output_shape: Shape) -> Array:
        """Return the real-valued result for `operands` in quantized units, exactly as every target computes it.

        Only ops with "own" quantization use this. They override it unless `run_reference` fixes every rounding.
        """
        return self.run_reference([x * scale for x, scale in zip(operands, scales, strict=True)], output_shape)

    @abstractmethod
    def map_channels(self, operand_ids: Sequence[ChannelIds]) -> list[ChannelIds]:
        """Return the input channels that each output channel is computed from, given an id for each input channel.

        Each array of the result has one id for each output channel. The list is empty if the op mixes channels.
        """

    def infer_dtype(self, operand_dtypes: Sequence[DType]) -> DType:
        if len(set(operand_dtypes)) > 1:
            raise ModelError(f"its operands have different dtypes ({', '.join(operand_dtypes)}); requantize one")
        return operand_dtypes[0]

    def keep_channels(self, operand_masks: Sequence[ChannelMask], output_mask: ChannelMask) -> Self:
        """Return the node after pruning. An op whose fields count or index channels overrides this."""
        return self

    def describe_settings(self) -> list[str]:
        """Return the fields as `fyolo info` prints them."""
        return []


@dataclass(frozen=True)
class Input(Op):
    """The preprocessed image. Always node 0."""

    channels: Literal[1, 3] = 3
    inputs: tuple[()] = ()
    op: Literal["input"] = "input"

    quantization = "own"
    is_scale_equivariant = False

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        raise ModelError("only the first node can be the input")

    def run_reference(self, operands: Sequence[Array], output_shape: Shape) -> Array:
        return operands[0]

    def map_channels(self, operand_ids: Sequence[ChannelIds]) -> list[ChannelIds]:
        return []

    def infer_dtype(self, operand_dtypes: Sequence[DType]) -> DType:
        return "uint8"


class NodeError(ModelError):
    """A node is invalid for its inputs. An importer can map `index` to a location in its source file."""

    def __init__(self, index: int, node: Op, reason: str) -> None:
        super().__init__(f"node {index} ({node.op}): {reason}")
        self.index, self.reason = index, reason


class UnsupportedError(ModelError):
    """A back end has no implementation of an op or an activation."""

    def __init__(self, backend: str, category: Literal["op", "activation"], name: str) -> None:
        super().__init__(f"{backend} does not support the {category} {name!r}. Use a model without it.")


def get_op_handler[Handler](handlers: Mapping[type, Handler], node: Op, backend: str) -> Handler:
    """Look up `node` in a back end's table: by its class, else by a base class such as `ElementwiseOp`."""
    for op_class in type(node).__mro__:
        if op_class in handlers:
            return handlers[op_class]
    raise UnsupportedError(backend, "op", node.op)


@dataclass(frozen=True)
class Graph:
    """Nodes in topological order, and the node index of each named output. It can be indexed and iterated."""

    nodes: tuple[Op, ...]
    outputs: Mapping[str, int]

    def __getitem__(self, index: int) -> Op:
        return self.nodes[index]

    def __iter__(self) -> Iterator[Op]:
        return iter(self.nodes)

    def __len__(self) -> int:
        return len(self.nodes)

    @cached_property
    def output_indices(self) -> list[int]:
        return list(self.outputs.values())

    @cached_property
    def consumers(self) -> dict[int, list[int]]:
        """For each node that an output depends on, the nodes that read it. One that reads it twice is listed twice."""
        consumers: dict[int, list[int]] = {index: [] for index in self.output_indices}
        for index in reversed(range(len(self))):
            if index in consumers:
                for operand in self[index].operands:
                    consumers.setdefault(operand, []).append(index)
        return consumers

    @cached_property
    def live_indices(self) -> list[int]:
        """The nodes that an output depends on, in order."""
        return sorted(self.consumers)

    def has_single_consumer(self, index: int) -> bool:
        return len(self.consumers[index]) == 1 and index not in self.output_indices

    def infer_shapes(self, imgsz: Size) -> tuple[Shape, ...]:
        """Return each node's shape. Raise `ModelError` if the graph is inconsistent or exceeds a limit."""
        if len(self) > MAX_NODES:
            raise ModelError(f"the graph has {len(self):,} nodes; the limit is {MAX_NODES:,}")
        if not all(1 <= size <= MAX_SIDE for size in imgsz):
            raise ModelError(f"imgsz is {imgsz[0]}x{imgsz[1]}; each dimension must be from 1 to {MAX_SIDE}")
        if not self.nodes or not isinstance(image := self[0], Input):
            raise ModelError("the graph must start with its input")
        shapes = [Shape(*imgsz, image.channels)]
        for index, node in enumerate(self.nodes[1:], 1):
            try:
                if not all(0 <= source < index for source in node.inputs):
                    raise ModelError(f"inputs={node.inputs} include a node that does not precede it")
                shapes.append(node.infer_shape([shapes[source] for source in node.inputs]))
                _check_shape(shapes[-1], imgsz)
            except ModelError as error:
                raise NodeError(index, node, str(error)) from None
        for name, index in self.outputs.items():
            if not 0 <= index < len(self):
                raise ModelError(f"output {name!r} is node {index}, but the graph has {len(self)} nodes")
        return tuple(shapes)

    @cached_property
    def dtypes(self) -> tuple[DType, ...]:
        """Each node's dtype in INT8 precision. Only a `Requantize` node differs from its operands."""
        dtypes: list[DType] = []
        for index, node in enumerate(self):
            try:
                dtypes.append(node.infer_dtype([dtypes[operand] for operand in node.operands]))
            except ModelError as error:
                raise NodeError(index, node, str(error)) from None
        return tuple(dtypes)


def _check_shape(shape: Shape, imgsz: Size) -> None:
    if not 1 <= shape.channels <= MAX_CHANNELS:
        raise ModelError(f"it has {shape.channels:,} channels; expected from 1 to {MAX_CHANNELS:,}")
    if min(shape) < 1:
        raise ModelError(f"its output is empty for a {imgsz[0]}x{imgsz[1]} input; use a larger imgsz")
    if shape.height * shape.width * shape.channels > MAX_ELEMENTS:
        raise ModelError(f"its output {tuple(shape)} exceeds the limit of {MAX_ELEMENTS:,} elements")
