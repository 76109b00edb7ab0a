"""The specification of each activation. Passes and back ends read these properties, and never test for a name."""

from collections.abc import Callable
from functools import partial
from math import inf, log
from typing import Any, Literal, NamedTuple

from fyolo.model.math_ops import Math, PortableMath

ActivationName = Literal[
    "linear", "relu", "relu6", "leaky", "logistic", "silu", "mish", "hardswish", "hardsigmoid", "hardsigmoid_paddle"
]

LEAKY_SLOPE = 0.1
LOGIT_LIMIT = 7.0  # beyond ±7, a sigmoid is within 0.001 of 0 or 1
_MISH_IDENTITY_THRESHOLD = 10.0  # above it, mish(x) == x in float32


class Gate(NamedTuple):
    """The activation `x * evaluate(x * slope)`. In this form, quantized units cost no further multiply."""

    slope: float
    evaluate: Callable[[Any, PortableMath], Any]

    def get_scale(self, inverse_scale: Any) -> Any:
        """Return the factor from quantized units to the argument of `evaluate`."""
        return self.slope / inverse_scale

    def apply_to(self, x: Any, math: PortableMath, scale: Any) -> Any:
        return x * self.evaluate(x * scale, math)


class Activation(NamedTuple):
    """A function f with |f(x)| <= max(|x|, 2), which the compiler's overflow check relies on."""

    #: None for a clamp to `output_range`.
    formula: Callable[[Any, Math], Any] | None
    output_range: tuple[float, float]
    #: Non-decreasing down to the last bit, so that it commutes with max pooling.
    is_monotonic: bool
    #: f(a * x) == a * f(x) for a > 0, so that channel equalization may scale its input.
    is_scale_equivariant: bool
    #: Outside this range `formula` is nearly constant. Exports that quantize its input use only this range.
    input_range: tuple[float, float] = (-inf, inf)
    #: Replaces `formula` where the result is rounded to uint8. It is cheaper, and differs by less than 0.003.
    gate: Gate | None = None

    @property
    def is_clamp(self) -> bool:
        return self.formula is None

    def apply_to(self, x: Any, math: Math, inverse_scale: Any = None) -> Any:
        """Return f(`x`). With `inverse_scale`, `x` and the result are in quantized units: real values times it."""
        if self.formula is None:
            for limit, bound in zip((math.maximum, math.minimum), self.output_range, strict=True):
                if abs(bound) < inf:
                    x = limit(x, bound if inverse_scale is None or bound == 0 else inverse_scale * bound)
            return x
        if inverse_scale is None or self.is_scale_equivariant:
            return self.formula(x, math)
        return self.formula(x / inverse_scale, math) * inverse_scale

    def apply_quantized(self, x: Any, math: PortableMath, inverse_scale: Any) -> Any:
        """Like `apply_to`, for a node of dtype uint8."""
        if self.gate:
            return self.gate.apply_to(x, math, self.gate.get_scale(inverse_scale))
        return self.apply_to(x, math, inverse_scale)


def _apply_hard_sigmoid(x: Any, math: Math, slope: float = 1) -> Any:
    return math.minimum(math.maximum(x * slope + 0.5, 0.0), 1.0)


def _make_hard_sigmoid(slope: float) -> Activation:
    return Activation(
        partial(_apply_hard_sigmoid, slope=slope),
        (0.0, 1.0),
        is_monotonic=True,
        is_scale_equivariant=False,
        input_range=(-0.5 / slope, 0.5 / slope),
    )


def _apply_mish(x: Any, math: Math) -> Any:
    """Return `x * tanh(softplus(x))`, with one exponential."""
    power = math.exp(math.minimum(x, _MISH_IDENTITY_THRESHOLD))
    numerator = power * (power + 2.0)
    return x * (numerator / (numerator + 2.0))


ACTIVATIONS: dict[ActivationName, Activation] = {
    "linear": Activation(None, (-inf, inf), is_monotonic=True, is_scale_equivariant=True),
    "relu": Activation(None, (0.0, inf), is_monotonic=True, is_scale_equivariant=True),
    "relu6": Activation(None, (0.0, 6.0), is_monotonic=True, is_scale_equivariant=False),
    "leaky": Activation(
        lambda x, math: math.maximum(x, x * LEAKY_SLOPE), (-inf, inf), is_monotonic=True, is_scale_equivariant=True
    ),
    "logistic": Activation(
        lambda x, math: math.sigmoid(x),
        (0.0, 1.0),
        is_monotonic=False,  # `PortableMath.exp` can decrease in its last bit
        is_scale_equivariant=False,
        input_range=(-LOGIT_LIMIT, LOGIT_LIMIT),
    ),
    "silu": Activation(
        lambda x, math: x * math.sigmoid(x),
        (-0.2785, inf),  # the minimum is at x = -1.278
        is_monotonic=False,
        is_scale_equivariant=False,
        input_range=(-LOGIT_LIMIT, inf),
        gate=Gate(1 / log(4), lambda z, math: math.approximate_sigmoid(z)),
    ),
    "mish": Activation(
        _apply_mish,
        (-0.3089, inf),  # the minimum is at x = -1.192
        is_monotonic=False,
        is_scale_equivariant=False,
        input_range=(-LOGIT_LIMIT, inf),
    ),
    "hardswish": Activation(
        lambda x, math: x * _apply_hard_sigmoid(x, math, 1 / 6),
        (-0.375, inf),  # the minimum is at x = -1.5
        is_monotonic=False,
        is_scale_equivariant=False,
        input_range=(-3.0, inf),
        gate=Gate(1 / 6, _apply_hard_sigmoid),
    ),
    "hardsigmoid": _make_hard_sigmoid(1 / 6),  # PyTorch's slope
    "hardsigmoid_paddle": _make_hard_sigmoid(0.2),  # the default slope of Paddle and of ONNX
}
