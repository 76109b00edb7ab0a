"""The compiler's layers and tensors. Each layer runs as one kernel."""

from dataclasses import dataclass, field
from typing import Any, Literal

from numpy.typing import NDArray

from fyolo.model.activations import ActivationName
from fyolo.model.graph import Op, Shape, Window
from fyolo.model.int8 import QuantParams
from fyolo.model.model import Floats

Precision = Literal["fp32", "int8"]


@dataclass(eq=False)
class Tensor:
    shape: Shape
    quant_params: QuantParams | None  # None for floats
    region: Literal["workspace", "pixels", "heads"] = "workspace"
    padding: Literal["zero", "lowest"] = "zero"
    stacked_window: Window | None = None  # if set, each pixel is this window of the image, column by column


@dataclass(eq=False)
class ConvWeights:
    """A convolution's parameters: floats, or integers with a requantization multiplier for each output channel."""

    weight: NDArray[Any]  # OIHW
    bias: NDArray[Any]
    multiplier: Floats | None = None
    inverse_scale: Floats | None = None  # for the activation, if it differs between output channels


@dataclass(eq=False)
class Layer:
    """A graph node with the ops fused into it. A convolution's second source is a residual, added to its result."""

    label: str
    node: Op
    sources: list[Tensor]
    output: Tensor
    macs: int = 0
    conv_weights: ConvWeights | None = field(default=None, repr=False)
    pooled: bool = False
    residual_activation: ActivationName = "linear"
    adds_partial_sums: bool = False  # whether the second source is instead added to the accumulators, as floats
    max_step_rows: int | None = None  # limits the rows that its kernel computes at a time

    @property
    def weight_bytes(self) -> int:
        return self.conv_weights.weight.nbytes if self.conv_weights else 0
