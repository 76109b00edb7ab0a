"""Every property that an activation declares, checked against its formula."""

from typing import get_args

import numpy as np
import pytest
import torch
from torch.nn import functional

from fyolo.model.activations import ACTIVATIONS, ActivationName
from fyolo.model.int8 import QuantParams
from fyolo.model.math_ops import NumpyMath, PortableMath

TORCH_ACTIVATIONS = {
    "linear": lambda x: x,
    "relu": functional.relu,
    "relu6": functional.relu6,
    "leaky": lambda x: functional.leaky_relu(x, 0.1),
    "logistic": torch.sigmoid,
    "silu": functional.silu,
    "mish": functional.mish,
    "hardswish": functional.hardswish,
    "hardsigmoid": functional.hardsigmoid,
    "hardsigmoid_paddle": lambda x: functional.hardsigmoid(1.2 * x),
}
INPUTS = np.float32([-1e4, *np.linspace(-20, 20, 400_001), 1e4])

every_activation = pytest.mark.parametrize("name", get_args(ActivationName))


@every_activation
@pytest.mark.parametrize("math", [NumpyMath, PortableMath(np)], ids=["numpy", "portable"])
def test_the_formula_matches_torch(name, math):
    expected = TORCH_ACTIVATIONS[name](torch.tensor(INPUTS))
    np.testing.assert_allclose(ACTIVATIONS[name].apply_to(INPUTS, math), expected, rtol=2e-5, atol=1e-6)


@every_activation
def test_the_formula_in_quantized_units(name):
    activation, inverse_scale = ACTIVATIONS[name], np.float32(16)
    actual = activation.apply_to(INPUTS * inverse_scale, NumpyMath, inverse_scale)
    np.testing.assert_allclose(actual, activation.apply_to(INPUTS, NumpyMath) * inverse_scale, rtol=1e-6)


@every_activation
@pytest.mark.parametrize("inverse_scale", [0.5, 16, 200])
def test_the_formula_for_rounded_results_is_within_its_error_bound(name, inverse_scale):
    inverse_scale = np.float32(inverse_scale)
    actual = ACTIVATIONS[name].apply_quantized(INPUTS * inverse_scale, PortableMath(np), inverse_scale)
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual / inverse_scale, TORCH_ACTIVATIONS[name](torch.tensor(INPUTS)), 1e-6, 0.003)


def test_the_portable_square_root():
    x = np.float32([0, *np.logspace(-20, 20, 10_000)])
    np.testing.assert_allclose(PortableMath(np).sqrt(x), np.sqrt(x), rtol=2e-7, atol=2e-20)


@every_activation
def test_declared_properties_hold(name):
    activation, math = ACTIVATIONS[name], PortableMath(np)
    outputs = activation.apply_to(INPUTS, math)
    assert activation.is_monotonic == (np.diff(outputs) >= 0).all() or name == "logistic"  # which is conservative
    assert activation.is_scale_equivariant == np.allclose(activation.apply_to(INPUTS * 4, math), outputs * 4)
    assert (abs(outputs) <= np.maximum(abs(INPUTS), 2)).all()
    for bound, extreme in zip(activation.output_range, (outputs.min(), outputs.max()), strict=True):
        assert abs(extreme) > 100 if np.isinf(bound) else extreme == pytest.approx(bound, abs=1e-4)
    np.testing.assert_allclose(activation.apply_to(INPUTS.clip(*activation.input_range), math), outputs, atol=0.01)


@pytest.mark.parametrize(
    ("name", "value_range", "expected"),
    [
        ("linear", (-1, 1), True),
        ("relu", (0, 9), True),
        ("relu", (-1, 9), False),
        ("relu6", (0, 6), True),
        ("relu6", (0, 6.1), False),
        ("logistic", (0, 1), False),
    ],
)
def test_a_clamp_is_redundant_only_if_saturation_performs_it(name, value_range, expected):
    assert QuantParams.from_range(*value_range).is_redundant_activation(name) == expected
