"""The functions that formulas call, besides arithmetic operators.

Activations, elementwise ops and heads are each written once, as a formula over a `Math` namespace. A back end evaluates
the formula on its own values: NumPy arrays, torch tensors, ONNX values or a kernel's registers.
"""

from math import factorial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

EXP_LIMIT = 30.0
_SQUARING_COUNT = 5
_TAYLOR_DEGREE = 10
_NEWTON_ITERATION_COUNT = 3
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127


class Math(Protocol):
    def exp(self, x: Any, /) -> Any: ...
    def sigmoid(self, x: Any, /) -> Any: ...
    def sqrt(self, x: Any, /) -> Any: ...
    def maximum(self, x: Any, y: Any, /) -> Any: ...
    def minimum(self, x: Any, y: Any, /) -> Any: ...


class NumpyMath:
    """NumPy's own functions, for the fp32 reference."""

    exp, sqrt, maximum, minimum = np.exp, np.sqrt, np.maximum, np.minimum

    @staticmethod
    def sigmoid(x: Array) -> Any:
        return 1 / (1 + np.exp(np.minimum(-x, 80)))  # exp(80) is finite in float32


class PortableMath:
    """Uses only correctly rounded float32 operations, so the INT8 reference and every target compute the same bits.

    `namespace` provides `maximum` and `minimum`: NumPy for arrays, or a kernel's `Function` for its registers.
    """

    def __init__(self, namespace: Any) -> None:
        self.maximum, self.minimum = namespace.maximum, namespace.minimum

    def exp(self, x: Any) -> Any:
        """A Taylor series, squared repeatedly. The relative error is below 1e-5; `x` is clamped to ±`EXP_LIMIT`."""
        reduced = self.minimum(self.maximum(x, -EXP_LIMIT), EXP_LIMIT) * 0.5**_SQUARING_COUNT
        power: Any = 1 / factorial(_TAYLOR_DEGREE)
        for degree in reversed(range(_TAYLOR_DEGREE)):
            power = power * reduced + 1 / factorial(degree)
        for _ in range(_SQUARING_COUNT):
            power = power * power
        return power

    def sigmoid(self, x: Any) -> Any:
        return 1.0 / (1.0 + self.exp(0.0 - x))

    def sqrt(self, x: Any) -> Any:
        """Newton's method for float32 `x` >= 0, from the float with half its exponent. The root of 0 is 1e-20."""
        root = ((x.view(np.uint32) >> 1) + (_EXPONENT_BIAS << _MANTISSA_BITS - 1)).view(np.float32)
        for _ in range(_NEWTON_ITERATION_COUNT):
            root = (root + x / root) * 0.5
        return root

    def approximate_exp2(self, x: Any) -> Any:
        """Return `2**x` for float32 `x` <= 0, within a relative 0.002. `x` is clamped to `-EXP_LIMIT`."""
        x, magic = self.maximum(x, -EXP_LIMIT), 1.5 * 2**_MANTISSA_BITS + _EXPONENT_BIAS
        biased = x + magic  # its low bits are the exponent of the nearest power of two
        remainder, power = x - (biased - magic), (biased.view(np.uint32) << _MANTISSA_BITS).view(np.float32)
        return power * ((remainder * 0.23843 + 0.70345) * remainder + 1.00044)

    def approximate_sigmoid(self, z: Any) -> Any:
        """Return `2**z / (2**z + 2**-z)`, the sigmoid of `z * ln(4)`, within 0.003. `z` is float32.

        The bits of a float grow almost linearly with its logarithm, so each power is `z` in fixed point, read as a
        float. Either is up to 6% too large, but their errors nearly cancel in the ratio.
        """
        # In [256, 512) a float has 15 fractional bits. The shift also sets the sign of both powers, which cancels too.
        biased = self.minimum(self.maximum(z, -EXP_LIMIT), EXP_LIMIT) + (256.0 + _EXPONENT_BIAS)
        bits = biased.view(np.uint32) << 8
        power, inverse_power = bits.view(np.float32), ((2 * _EXPONENT_BIAS << _MANTISSA_BITS) - bits).view(np.float32)
        return power / (power + inverse_power)
