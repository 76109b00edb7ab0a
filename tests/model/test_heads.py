import math

import numpy as np
import pytest
import torch

from fyolo.model.heads import DflBoxCoder, DistanceBoxCoder, Head
from fyolo.model.math_ops import NumpyMath

GRID, IMGSZ, CELL_XY = (4, 10), (100, 200), (2, 1)
THREE_QUARTERS, DOUBLE = math.log(3), math.log(2)  # before a sigmoid, and before an exponential


@pytest.mark.parametrize(("namespace", "array"), [(NumpyMath, np.array), (torch, torch.tensor)])
@pytest.mark.parametrize(
    ("head", "raw", "center", "size"),
    [
        (
            Head.from_kind("output0", "region", ((3, 2),)),
            (0, THREE_QUARTERS, DOUBLE, 0),
            (2.5 / 10, 1.75 / 4),
            (0.6, 0.5),
        ),
        (
            Head.from_kind("output0", "yolo", ((20, 30),)),
            (THREE_QUARTERS, 0, 0, DOUBLE),
            (2.75 / 10, 1.5 / 4),
            (0.1, 0.6),
        ),
        (
            Head.from_kind("output0", "yolo", ((20, 30),), 1.2),
            (THREE_QUARTERS, -99, 0, 0),
            (2.8 / 10, 0.9 / 4),
            (0.1, 0.3),
        ),
        (
            Head.from_kind("output0", "ssd", ((0.2, 0.4),)),
            (5, -10, 5 * DOUBLE, 0),
            (0.25 + 0.1, 0.375 - 0.4),
            (0.4, 0.4),
        ),
    ],
)
def test_decode_xyxy(namespace, array, head, raw, center, size):
    xyxy = head.box_coder.decode_xyxy(array(raw), CELL_XY, GRID, head.box_coder.get_priors(GRID, IMGSZ)[0], namespace)
    center, half = np.array(center), np.array(size) / 2
    np.testing.assert_allclose(list(map(float, xyxy)), [*(center - half), *(center + half)], atol=1e-6)


def test_distances_are_measured_in_cells_from_the_cell_center():
    xyxy = DistanceBoxCoder().decode_xyxy([1, 0.5, 2, 1.5], CELL_XY, GRID, (1 / 10, 1 / 4), NumpyMath)
    np.testing.assert_allclose(xyxy, [1.5 / 10, 1 / 4, 4.5 / 10, 3 / 4])


def test_dfl_is_the_expectation_under_a_softmax():
    logits = np.random.default_rng(0).normal(800, 3, (4, 16))  # exp(800) overflows
    expected = torch.tensor(logits).softmax(1) @ torch.arange(16.0).double()
    np.testing.assert_allclose(DflBoxCoder().decode_distances(list(logits.ravel()), NumpyMath), expected)
