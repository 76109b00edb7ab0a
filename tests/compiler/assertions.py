"""Assertions that compare a compiled network with the reference implementations."""

import math

import numpy as np
import pytest

from fyolo.compiler import fusion, schedule
from fyolo.compiler.driver import plan_network
from fyolo.model import int8_reference, reference
from fyolo.runtime.postprocess import split_heads
from tests.compiler.target_runner import OutputBuffer
from tests.random_models import make_random_pixels

both_precisions = pytest.mark.parametrize("precision", ["fp32", "int8"])


def assert_heads_match(heads, model, pixels, precision):
    expected = (reference if precision == "fp32" else int8_reference).forward(model, pixels)
    for index, actual, expected_head in zip(model.graph.output_indices, heads, expected, strict=True):
        description = f"{model.graph[index]} of {model.shapes[index]}"
        tolerance = 1e-4 * max(1, np.abs(expected_head).max()) if precision == "fp32" else 0
        np.testing.assert_allclose(actual, expected_head, rtol=0, atol=tolerance, equal_nan=False, err_msg=description)


def assert_matches_reference(runner, model, precision, images=()):
    """Run `model` on noise and on any other `images`, and compare its heads with the reference."""
    network, shapes = plan_network(model, runner.target, precision), model.output_shapes
    images = [make_random_pixels(model, 1), *images]
    outputs = OutputBuffer(4 * sum(map(math.prod, shapes))), OutputBuffer(network.workspace_bytes)
    calls = [[pixels, *outputs, network.constants.bytes] for pixels in images]
    for pixels, runs in zip(images, runner.run(network.program, "network", calls), strict=True):
        for heads, _ in runs:
            assert_heads_match(split_heads(heads.view(np.float32), shapes), model, pixels, precision)


def set_cache_budgets(monkeypatch, small_tensor_bytes, row_tile_bytes):
    """Set the cache budgets. Small ones make small graphs form fusion groups and row tiles, as large graphs do."""
    monkeypatch.setattr(fusion, "SMALL_TENSOR_BYTES", small_tensor_bytes)
    monkeypatch.setattr(schedule, "ROW_TILE_BYTES", row_tile_bytes)
