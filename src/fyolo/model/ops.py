"""The specification of each op. `graph.Op` documents the interface, and the base class states the access pattern."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import log
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fyolo.errors import ModelError
from fyolo.model.activations import ActivationName
from fyolo.model.graph import MAX_WINDOW, ChannelIds, ChannelMask, DType, Input, Op, Shape, Window
from fyolo.model.math_ops import Array, Math, NumpyMath, PortableMath

BATCH_NORM_EPSILON = 1e-5
MAX_ATTENTION_PIXELS = 1 << 14  # a stride of 32 at the largest input size
MAX_KEY_CHANNELS = 256  # float32 adds this many products of bytes exactly
MAX_POOLED_PIXELS = 1 << 23  # the sum of this many bytes fits in 32 bits
POINTWISE = Window()


class ElementwiseOp(Op):
    """Each output element depends only on the operands' elements at its position. Axes of size 1 are broadcast.

    The reference, the compiler, ONNX and torch all evaluate `apply_formula`, so they need no code for a new subclass.
    """

    quantization = "own"

    @abstractmethod
    def apply_formula(self, operands: Sequence[Any], math: Math) -> Any:
        """Return the result for real-valued `operands`, using only arithmetic operators and `math`."""

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        try:
            return Shape(*np.broadcast_shapes(*input_shapes))
        except ValueError:
            raise ModelError(f"cannot broadcast the shapes {list(map(tuple, input_shapes))}") from None

    def run_reference(self, operands: Sequence[Array], output_shape: Shape) -> Array:
        return np.asarray(self.apply_formula(operands, NumpyMath))

    def run_quantized(self, operands: Sequence[Array], scales: Sequence[np.float32], output_shape: Shape) -> Array:
        reals = [x * scale for x, scale in zip(operands, scales, strict=True)]
        return np.asarray(self.apply_formula(reals, PortableMath(np)))

    def map_channels(self, operand_ids: Sequence[ChannelIds]) -> list[ChannelIds]:
        return list(np.broadcast_arrays(*operand_ids))


class WindowOp(Op):
    """Each output pixel depends on a window of the padded input."""

    window: Window
    padding: ClassVar[Literal["zero", "lowest"]]

    def extract_windows(self, x: Array) -> Array:
        """Return a view of shape (height, width, channels, size, size)."""
        window = self.window
        pads = window.pad_begin, window.pad_end
        padded = np.pad(x, (pads, pads, (0, 0)), constant_values=0 if self.padding == "zero" else -np.inf)
        windows = sliding_window_view(padded, (window.extent, window.extent), axis=(0, 1))
        return windows[:: window.stride, :: window.stride, :, :: window.dilation, :: window.dilation]

    def describe_settings(self) -> list[str]:
        return [str(self.window)]


@dataclass(frozen=True)
class Conv(WindowOp):
    """Convolution, then the optional batch norm, then the bias, then the activation."""

    inputs: tuple[int]
    channels: int
    window: Window = POINTWISE
    groups: int = 1
    batch_norm: bool = False
    activation: ActivationName = "linear"
    op: Literal["conv"] = "conv"

    padding = "zero"
    quantization = "own"
    is_scale_equivariant = True

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        (shape,) = input_shapes
        if self.groups < 1 or shape.channels % self.groups or self.channels % self.groups:
            raise ModelError(
                f"groups={self.groups} must divide its {shape.channels} input and {self.channels} output channels"
            )
        return self.window.infer_shape(shape, self.channels)

    def run_reference(self, operands: Sequence[Array], output_shape: Shape) -> Array:
        """`operands` are the input, the OIHW weight and the bias, with batch norm folded in."""
        x, weight, bias = operands
        return np.asarray(self.apply_weight(x, weight) + bias)

    def apply_weight(self, x: Array, weight: Array) -> Array:
        """Return the convolution of `x` with the OIHW `weight`."""
        patches = self.extract_windows(x)
        height, width = patches.shape[:2]
        rows = patches.reshape(height * width, self.groups, -1).transpose(1, 0, 2)
        filters = weight.reshape(self.groups, self.channels // self.groups, -1).transpose(0, 2, 1)
        products: Array = rows @ filters
        return products.transpose(1, 0, 2).reshape(height, width, self.channels)

    def map_channels(self, operand_ids: Sequence[ChannelIds]) -> list[ChannelIds]:
        is_depthwise = self.groups == len(operand_ids[0])
        return [operand_ids[0].repeat(self.channels // self.groups)] if is_depthwise else []

    def keep_channels(self, operand_masks: Sequence[ChannelMask], output_mask: ChannelMask) -> Self:
        (mask,) = operand_masks
        groups = int(mask.sum()) if self.groups == len(mask) else self.groups
        return replace(self, channels=int(output_mask.sum()), groups=groups)

    def describe_settings(self) -> list[str]:
        groups = [f"{self.groups} groups"] if self.groups > 1 else []
        return [str(self.window), *groups, *["batch norm"] * self.batch_norm, self.activation]


@dataclass(frozen=True)
class MaxPool(WindowOp):
    inputs: tuple[int]
    window: Window
    op: Literal["maxpool"] = "maxpool"

    padding = "lowest"
    quantization = "shared"
    is_scale_equivariant = True

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        if self.window.dilation != 1:
            raise ModelError(f"dilation={self.window.dilation} is not supported in a max pool")
        return self.window.infer_shape(input_shapes[0], input_shapes[0].channels)

    def run_reference(self, operands: Sequence[Array], output_shape: Shape) -> Array:
        return np.asarray(self.extract_windows(operands[0]).max((3, 4)))

    def map_channels(self, operand_ids: Sequence[ChannelIds]) -> list[ChannelIds]:
        return [operand_ids[0]]


@dataclass(frozen=True)
class Add(ElementwiseOp):
    """A residual add. It does not broadcast, because the compiler fuses it into a convolution."""

    inputs: tuple[int, int]
    activation: ActivationName = "linear"
    op: Literal["add"] = "add"

    is_scale_equivariant = True

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        first, second = input_shapes
        if first != second:
            raise ModelError(f"its inputs have unequal shapes, {tuple(first)} and {tuple(second)}")
        return first

    def apply_formula(self, operands: Sequence[Any], math: Math) -> Any:
        return operands[0] + operands[1]

    def describe_settings(self) -> list[str]:
        return [self.activation]


@dataclass(frozen=True)
class Mul(ElementwiseOp):
    inputs: tuple[int, int]
    op: Literal["mul"] = "mul"

    is_scale_equivariant = False  # scaling both operands by a scales the product by a squared

    def apply_formula(self, operands: Sequence[Any], math: Math) -> Any:
        return operands[0] * operands[1]


@dataclass(frozen=True)
class Activate(ElementwiseOp):
    """An activation whose input is not a convolution or an add, or has another consumer."""

    inputs: tuple[int]
    activation: ActivationName = "linear"
    op: Literal["activate"] = "activate"

    is_scale_equivariant = True

    def apply_formula(self, operands: Sequence[Any], math: Math) -> Any:
        return operands[0]

    def describe_settings(self) -> list[str]:
        return [self.activation]


@dataclass(frozen=True)
class Requantize(ElementwiseOp):
    """In INT8 precision, converts its input to `dtype`. In fp32 precision it is the identity.

    To "uint8", the result has its own calibrated range, so the input of a `Concat` need not share one with the others.
    To "float32", it starts a region of the graph that is not quantized, up to the next `Requantize`.
    """

    inputs: tuple[int]
    dtype: DType = "uint8"
    op: Literal["requantize"] = "requantize"

    is_scale_equivariant = True

    def apply_formula(self, operands: Sequence[Any], math: Math) -> Any:
        return operands[0]

    def infer_dtype(self, operand_dtypes: Sequence[DType]) -> DType:
        return self.dtype

    def describe_settings(self) -> list[str]:
        return [self.dtype]


@dataclass(frozen=True)
class Concat(Op):
    """Concatenation along the channel axis."""

    inputs: tuple[int, ...]
    op: Literal["concat"] = "concat"

    quantization = "shared"
    is_scale_equivariant = True

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        sizes = {shape[:2] for shape in input_shapes}
        if len(sizes) != 1:
            raise ModelError(f"its inputs have unequal sizes {sorted(sizes)}; try a multiple of 32 as input size")
        return input_shapes[0]._replace(channels=sum(shape.channels for shape in input_shapes))

    def run_reference(self, operands: Sequence[Array], output_shape: Shape) -> Array:
        return np.concatenate(operands, axis=2)

    def map_channels(self, operand_ids: Sequence[ChannelIds]) -> list[ChannelIds]:
        return [np.concatenate(operand_ids)]


@dataclass(frozen=True)
class Slice(Op):
    """The channels in [`start`, `stop`)."""

    inputs: tuple[int]
    start: int
    stop: int
    op: Literal["slice"] = "slice"

    quantization = "shared"
    is_scale_equivariant = True

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        (shape,) = input_shapes
        if not 0 <= self.start < self.stop <= shape.channels:
            raise ModelError(f"{self.start}:{self.stop} is not a non-empty range of its {shape.channels} channels")
        return shape._replace(channels=self.stop - self.start)

    def run_reference(self, operands: Sequence[Array], output_shape: Shape) -> Array:
        return operands[0][..., self.start : self.stop]

    def map_channels(self, operand_ids: Sequence[ChannelIds]) -> list[ChannelIds]:
        return [operand_ids[0][self.start : self.stop]]

    def keep_channels(self, operand_masks: Sequence[ChannelMask], output_mask: ChannelMask) -> Self:
        (mask,) = operand_masks
        return replace(self, start=int(mask[: self.start].sum()), stop=int(mask[: self.stop].sum()))

    def describe_settings(self) -> list[str]:
        return [f"channels {self.start}:{self.stop}"]


@dataclass(frozen=True)
class Gather(Op):
    """Output channel n is input channel `indices[n]`. A channel shuffle is one example."""

    inputs: tuple[int]
    indices: tuple[int, ...]
    op: Literal["gather"] = "gather"

    quantization = "shared"
    is_scale_equivariant = True

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        (shape,) = input_shapes
        if not all(0 <= index < shape.channels for index in self.indices):
            raise ModelError(f"its indices must be in [0, {shape.channels}), the range of its input's channels")
        return shape._replace(channels=len(self.indices))

    def run_reference(self, operands: Sequence[Array], output_shape: Shape) -> Array:
        return operands[0][..., list(self.indices)]

    def map_channels(self, operand_ids: Sequence[ChannelIds]) -> list[ChannelIds]:
        return [operand_ids[0][list(self.indices)]]

    def keep_channels(self, operand_masks: Sequence[ChannelMask], output_mask: ChannelMask) -> Self:
        new_indices = np.cumsum(operand_masks[0]) - 1
        return replace(self, indices=tuple(new_indices[list(self.indices)][output_mask].tolist()))


def _check_factor(factor: int) -> None:
    if not 1 <= factor <= MAX_WINDOW:
        raise ModelError(f"factor={factor} must be from 1 to {MAX_WINDOW}")


@dataclass(frozen=True)
class SpaceToDepth(Op):
    """Concatenates the pixels of each `factor` by `factor` block, in row-major order, as ONNX's op does."""

    inputs: tuple[int]
    factor: int = 2
    op: Literal["space_to_depth"] = "space_to_depth"

    quantization = "shared"
    is_scale_equivariant = True

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        _check_factor(self.factor)
        ((height, width, channels),) = input_shapes
        if height % self.factor or width % self.factor:
            raise ModelError(f"factor={self.factor} must divide its input size {height}x{width}")
        return Shape(height // self.factor, width // self.factor, channels * self.factor**2)

    def run_reference(self, operands: Sequence[Array], output_shape: Shape) -> Array:
        blocks = operands[0].reshape(output_shape.height, self.factor, output_shape.width, -1)
        return blocks.swapaxes(1, 2).reshape(output_shape)

    def map_channels(self, operand_ids: Sequence[ChannelIds]) -> list[ChannelIds]:
        return [np.tile(operand_ids[0], self.factor**2)]

    def describe_settings(self) -> list[str]:
        return [f"/{self.factor}"]


@dataclass(frozen=True)
class DepthToSpace(Op):
    """The inverse of `SpaceToDepth`. After a convolution, it completes a transposed convolution of stride `factor`."""

    inputs: tuple[int]
    factor: int = 2
    op: Literal["depth_to_space"] = "depth_to_space"

    quantization = "shared"
    is_scale_equivariant = True

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        _check_factor(self.factor)
        ((height, width, channels),) = input_shapes
        if channels % self.factor**2:
            raise ModelError(f"the square of factor={self.factor} must divide its {channels} input channels")
        return Shape(height * self.factor, width * self.factor, channels // self.factor**2)

    def run_reference(self, operands: Sequence[Array], output_shape: Shape) -> Array:
        (x,) = operands
        return x.reshape(*x.shape[:2], self.factor, -1).swapaxes(1, 2).reshape(output_shape)

    def map_channels(self, operand_ids: Sequence[ChannelIds]) -> list[ChannelIds]:
        return np.split(operand_ids[0], self.factor**2)

    def describe_settings(self) -> list[str]:
        return [f"x{self.factor}"]


@dataclass(frozen=True)
class Reorg(Op):
    """YOLOv2's `reorg`: a space-to-depth that misreads the shape of its channels-first buffer, and so mixes pixels."""

    inputs: tuple[int]
    factor: int = 2
    op: Literal["reorg"] = "reorg"

    quantization = "shared"
    is_scale_equivariant = True

    AXES: ClassVar = (2, 4, 0, 1, 3)  # the transposition of `get_buffer_shape`

    def get_buffer_shape(self, height: int, width: int) -> tuple[int, ...]:
        """Return the shape that Darknet assumes for an input of `height` by `width`."""
        return -1, height, self.factor, width, self.factor

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        output_shape = SpaceToDepth(self.inputs, self.factor).infer_shape(input_shapes)
        DepthToSpace(self.inputs, self.factor).infer_shape(input_shapes)  # checks the channel count
        return output_shape

    def run_reference(self, operands: Sequence[Array], output_shape: Shape) -> Array:
        (x,), (height, width, channels) = operands, output_shape
        buffer = x.transpose(2, 0, 1).reshape(self.get_buffer_shape(*x.shape[:2])).transpose(self.AXES)
        return buffer.reshape(channels, height, width).transpose(1, 2, 0)

    def map_channels(self, operand_ids: Sequence[ChannelIds]) -> list[ChannelIds]:
        return []

    def describe_settings(self) -> list[str]:
        return [f"/{self.factor}"]


@dataclass(frozen=True)
class Upsample(Op):
    """Nearest-neighbor upsampling of the first input.

    The result is cropped at the bottom and right to the size of the optional second input, whose values are not read.
    This lets a feature pyramid accept any input size.
    """

    inputs: tuple[int] | tuple[int, int]
    factor: int = 2
    op: Literal["upsample"] = "upsample"

    quantization = "shared"
    is_scale_equivariant = True

    @property
    def operands(self) -> tuple[int, ...]:
        return self.inputs[:1]

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        _check_factor(self.factor)
        shape, *crop_shapes = input_shapes
        height, width = shape.height * self.factor, shape.width * self.factor
        crop_height, crop_width = crop_shapes[0][:2] if crop_shapes else (height, width)
        if crop_height > height or crop_width > width:
            raise ModelError(f"{height}x{width} cannot be cropped to {crop_height}x{crop_width}")
        return Shape(crop_height, crop_width, shape.channels)

    def run_reference(self, operands: Sequence[Array], output_shape: Shape) -> Array:
        return operands[0].repeat(self.factor, 0).repeat(self.factor, 1)[: output_shape.height, : output_shape.width]

    def map_channels(self, operand_ids: Sequence[ChannelIds]) -> list[ChannelIds]:
        return [operand_ids[0]]

    def describe_settings(self) -> list[str]:
        return [f"x{self.factor}"]


def interpolate_linearly(x: Any, neighbor: Any, weight: float) -> Any:
    return x + (neighbor - x) * weight


@dataclass(frozen=True)
class BilinearUpsample(Op):
    """Bilinear upsampling with half-pixel centers (torch's `align_corners=False`). Edge pixels are replicated."""

    inputs: tuple[int]
    factor: int = 2
    op: Literal["bilinear_upsample"] = "bilinear_upsample"

    quantization = "own"
    is_scale_equivariant = True

    @property
    def taps(self) -> list[tuple[int, float]]:
        """For each output along one axis of an input pixel, the offset of the neighbor that it reads and its weight."""
        distances = ((phase + 0.5) / self.factor - 0.5 for phase in range(self.factor))
        return [(-1 if distance < 0 else 1, abs(distance)) for distance in distances]

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        _check_factor(self.factor)
        ((height, width, channels),) = input_shapes
        return Shape(height * self.factor, width * self.factor, channels)

    def run_reference(self, operands: Sequence[Array], output_shape: Shape) -> Array:
        (x,) = operands
        for _ in range(2):  # vertically, then horizontally
            rows = np.arange(len(x))
            phases = [interpolate_linearly(x, x.take(rows + dy, 0, mode="clip"), weight) for dy, weight in self.taps]
            x = np.stack(phases, 1).reshape(-1, *x.shape[1:]).swapaxes(0, 1)
        return x

    def map_channels(self, operand_ids: Sequence[ChannelIds]) -> list[ChannelIds]:
        return [operand_ids[0]]

    def describe_settings(self) -> list[str]:
        return [f"x{self.factor}"]


@dataclass(frozen=True)
class GlobalAveragePool(Op):
    """The mean of each channel, as one pixel. A windowed average is a depthwise `Conv` with constant weights."""

    inputs: tuple[int]
    op: Literal["global_average_pool"] = "global_average_pool"

    quantization = "own"
    is_scale_equivariant = True

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        ((height, width, channels),) = input_shapes
        if height * width > MAX_POOLED_PIXELS:
            raise ModelError(f"its input exceeds the limit of {MAX_POOLED_PIXELS:,} pixels; use a smaller imgsz")
        return Shape(1, 1, channels)

    def run_reference(self, operands: Sequence[Array], output_shape: Shape) -> Array:
        (x,) = operands
        sums = x.sum((0, 1), np.float64, keepdims=True)  # exact for quantized values
        return np.asarray(sums.astype(x.dtype) * (1 / (x.shape[0] * x.shape[1])))

    def run_quantized(self, operands: Sequence[Array], scales: Sequence[np.float32], output_shape: Shape) -> Array:
        return self.run_reference(operands, output_shape) * scales[0]

    def map_channels(self, operand_ids: Sequence[ChannelIds]) -> list[ChannelIds]:
        return [operand_ids[0]]


@dataclass(frozen=True)
class Attention(Op):
    """Multi-head self-attention over pixels: `softmax(scale * queries @ keys.T) @ values` for each head.

    The inputs are the queries, keys and values. Their channels, and the output's, are `head_count` equal ranges. The
    pixels, in row-major order, are `area_count` equal ranges, and each attends only to itself (YOLO12).
    """

    inputs: tuple[int, int, int]
    head_count: int
    scale: float
    area_count: int = 1
    op: Literal["attention"] = "attention"

    quantization = "own"
    is_scale_equivariant = False

    WEIGHT_TOTAL: ClassVar = 2.0**15 - 1  # what a query's weights add up to in INT8, before they are rounded

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        queries, keys, values = input_shapes
        if queries != keys or keys[:2] != values[:2]:
            raise ModelError(f"its queries, keys and values have mismatched shapes {list(map(tuple, input_shapes))}")
        if self.head_count < 1 or keys.channels % self.head_count or values.channels % self.head_count:
            raise ModelError(
                f"head_count={self.head_count} must divide its {keys.channels} key and {values.channels} value channels"
            )
        if keys.channels > MAX_KEY_CHANNELS * self.head_count:
            raise ModelError(f"a head's keys exceed the limit of {MAX_KEY_CHANNELS} channels")
        pixel_count = keys.height * keys.width
        if self.area_count < 1 or pixel_count % self.area_count:
            raise ModelError(f"area_count={self.area_count} must divide its {pixel_count} pixels")
        if pixel_count > MAX_ATTENTION_PIXELS * self.area_count:
            raise ModelError(f"an area exceeds the limit of {MAX_ATTENTION_PIXELS:,} pixels; use a smaller imgsz")
        if not 0 < self.scale < np.inf:
            raise ModelError(f"scale={self.scale} must be positive and finite")
        return values

    def run_reference(self, operands: Sequence[Array], output_shape: Shape) -> Array:
        queries, keys, values = map(self._split_heads, operands)
        logits = queries @ keys.swapaxes(2, 3) * self.scale
        weights = np.exp(logits - logits.max(3, keepdims=True))
        return np.asarray(weights @ values / weights.sum(3, keepdims=True)).swapaxes(1, 2).reshape(output_shape)

    def run_quantized(self, operands: Sequence[Array], scales: Sequence[np.float32], output_shape: Shape) -> Array:
        """The softmax is rounded to integers, so that both matrix products are exact, even in float32."""
        queries, keys, values = map(self._split_heads, operands)
        logits = queries @ keys.swapaxes(2, 3)
        exponents = (logits - logits.max(3, keepdims=True)) * self.get_exponent_scale(scales[0], scales[1])
        powers = PortableMath(np).approximate_exp2(exponents)
        weights = np.rint(powers * (self.WEIGHT_TOTAL / powers.cumsum(3)[..., -1:]))  # cumsum adds in the keys' order
        results: Array = weights @ values * (scales[2] / weights.sum(3, keepdims=True))
        return results.swapaxes(1, 2).reshape(output_shape)

    def get_exponent_scale(self, query_scale: Any, key_scale: Any) -> Any:
        """Return the factor from the product of a quantized query and key to the base-2 logarithm of its weight."""
        return query_scale * key_scale * (self.scale / log(2))

    def map_channels(self, operand_ids: Sequence[ChannelIds]) -> list[ChannelIds]:
        return []

    def describe_settings(self) -> list[str]:
        return [f"{self.head_count} heads", *[f"{self.area_count} areas"] * (self.area_count > 1)]

    def _split_heads(self, x: Array) -> Array:
        """Return a view of shape (areas, heads, pixels, channels)."""
        return x.reshape(self.area_count, -1, self.head_count, x.shape[2] // self.head_count).swapaxes(1, 2)


#: The ops that a model file can contain.
Node = (
    Input
    | Conv
    | MaxPool
    | Add
    | Mul
    | Activate
    | Requantize
    | Concat
    | Slice
    | Gather
    | SpaceToDepth
    | DepthToSpace
    | Reorg
    | Upsample
    | BilinearUpsample
    | GlobalAveragePool
    | Attention
)
