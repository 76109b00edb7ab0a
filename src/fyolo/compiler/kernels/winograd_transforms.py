"""The transforms of Winograd's algorithm (Lavin and Gray), for floats and for integers.

In integers the algorithm is exact. The filter transform is scaled to whole numbers, transformed filters and patches fit
16 bits, and everything after them is computed modulo 2**32. The scale is then divided out: its odd factor with a
modular inverse, and its power of two with a shift, which leaves fewer valid bits.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fyolo.compiler.ir import Value

Transform = Callable[[Sequence[Value]], list[Value]]


class WinogradTransforms(NamedTuple):
    """Three transforms, each along one axis, that together compute `tile_size` outputs of a 3-tap filter."""

    tile_size: int
    patch: Transform
    result: Transform
    filter: tuple[tuple[int, ...], ...]  # times `filter_scale`
    filter_scale: int
    #: The integer result transform doubles its last input, so that the filter's last row can be halved to fit 16 bits.
    halves_last_row: bool = False

    def __repr__(self) -> str:
        return f"F({self.tile_size}, 3)"

    @property
    def exact_bits(self) -> int:
        """The integer results are exact if they fit a signed integer of this many bits."""
        return 32 - self._shift

    def transform_filters(self, filters: NDArray[Any]) -> NDArray[Any]:
        """Return (position, n) float32 or int16 for the (9, n) float32 or int8 `filters`."""
        matrix = np.array(self.filter, np.float64)
        if filters.dtype.kind == "f":
            matrix /= self.filter_scale
        elif self.halves_last_row:
            matrix[-1] /= 2
        transformed = np.kron(matrix, matrix).astype(np.float32) @ filters.astype(np.float32)
        return transformed if filters.dtype.kind == "f" else transformed.astype(np.int16)

    def transform_patch(self, rows: Sequence[Sequence[Value]]) -> list[Value]:
        return _transform_both_axes(self.patch, rows)

    def transform_products(self, rows: Sequence[Sequence[Value]]) -> list[Value]:
        if rows[0][0].type.kind == "float":
            return _transform_both_axes(self.result, rows)
        scaled = _transform_both_axes(lambda m: self.result([*m[:-1], m[-1] << self.halves_last_row]), rows)
        inverse = pow(self.filter_scale**2 >> self._shift, -1, 1 << 32)
        return [value * inverse >> self._shift for value in scaled]

    @property
    def _shift(self) -> int:
        """The exponent of 2 in the scale of both axes."""
        return 2 * ((self.filter_scale & -self.filter_scale).bit_length() - 1)


def _transform_both_axes(transform: Transform, rows: Sequence[Sequence[Value]]) -> list[Value]:
    """Apply `transform` along both axes of the square `rows`. Return the result in row-major order."""
    columns = [transform(column) for column in zip(*rows, strict=True)]
    return [value for row in zip(*columns, strict=True) for value in transform(row)]


def _add_multiple(x: Value, factor: int, addend: Value) -> Value:
    """Return `x * factor + addend`. The magnitude of `factor` is a power of two."""
    if x.type.kind == "float":
        return x.function.fma(x, factor, addend)
    multiple = x << abs(factor).bit_length() - 1
    return addend + multiple if factor > 0 else addend - multiple


def _transform_patch_2(d: Sequence[Value]) -> list[Value]:
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]


def _transform_result_2(m: Sequence[Value]) -> list[Value]:
    return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]


def _transform_patch_4(d: Sequence[Value]) -> list[Value]:
    fma = _add_multiple
    a, b, c, e = fma(d[2], -4, d[4]), fma(d[1], -4, d[3]), d[4] - d[2], d[3] - d[1]
    return [fma(d[0] - d[2], 4, c), a + b, a - b, fma(e, 2, c), fma(e, -2, c), fma(e, -4, d[5] - d[3])]


def _transform_result_4(m: Sequence[Value]) -> list[Value]:
    fma = _add_multiple
    a, b, c, e = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [m[0] + a + c, fma(e, 2, b), fma(c, 4, a), fma(e, 8, b) + m[5]]


TRANSFORMS = (
    WinogradTransforms(2, _transform_patch_2, _transform_result_2, ((2, 0, 0), (1, 1, 1), (1, -1, 1), (0, 0, 2)), 2),
    WinogradTransforms(
        4,
        _transform_patch_4,
        _transform_result_4,
        ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 24)),
        24,
        halves_last_row=True,
    ),
)
