"""The features of AlexeyAB's fork, which Debian's Darknet lacks, against NumPy versions of the fork's loops."""

from itertools import product

import numpy as np
import pytest
from scipy.special import expit

import fyolo
from fyolo.model import reference
from fyolo.model.darknet import read_darknet
from tests.model.darknet.factories import NEW_COORDS, write_cfg, write_weights
from tests.random_models import make_random_pixels, randomize_weights

HEIGHT, WIDTH, ANCHORS = 16, 24, [(15, 20), (4, 6)]


def convolve(x, weights, index, stride=1, dilation=1):
    """`pad=1`: the output size ignores the dilation, and the padding is multiplied by it. `x` is channels first."""
    weight, size = weights[f"{index}.weight"], weights[f"{index}.weight"].shape[2]
    height, width = ((side + size // 2 * 2 - size) // stride + 1 for side in x.shape[1:])
    padded = np.pad(x, [(0, 0), *[(size // 2 * dilation,) * 2] * 2])
    return weights[f"{index}.bias"][:, None, None] + sum(
        np.tensordot(
            weight[..., dy, dx], padded[:, dy * dilation :: stride, dx * dilation :: stride][:, :height, :width], 1
        )
        for dy, dx in product(range(size), repeat=2)
    )


def apply_reorg3d(x, stride):
    offsets = (divmod(channel, len(x)) for channel in range(len(x) * stride**2))
    return np.stack([x[channel, offset // stride :: stride, offset % stride :: stride] for offset, channel in offsets])


def decode_new_coords(x, scale_xy):
    """Return each box's center and size as fractions, and its scores. `x` is the output of the logistic."""
    fields, (rows, columns) = x.reshape(len(ANCHORS), -1, *x.shape[1:]), x.shape[1:]
    boxes, scores = [], []
    for row, column, anchor in product(range(rows), range(columns), range(len(ANCHORS))):
        values = fields[anchor, :, row, column]
        center = (values[:2] * scale_xy - (scale_xy - 1) / 2 + (column, row)) / (columns, rows)
        boxes.append([*center, *values[2:4] ** 2 * 4 * ANCHORS[anchor] / (WIDTH, HEIGHT)])
        scores.append(values[4] * values[5:])
    return boxes, scores


@pytest.mark.parametrize("scale_xy", [2.0, 1.05])
def test_mish_swish_dilation_reorg3d_and_new_coords(tmp_path, scale_xy):
    layers = f"""[conv] filters=6 size=3 pad=1 dilation=2 activation=mish [reorg3d] stride=2
        [conv] filters=5 size=3 stride=2 pad=1 dilation=3 activation=swish
        {NEW_COORDS.replace("[yolo]", "dilation=2 [yolo]")} scale_x_y={scale_xy}"""
    cfg = write_cfg(tmp_path, layers, f"height={HEIGHT} width={WIDTH}")
    model = randomize_weights(read_darknet(cfg))
    write_weights(cfg.with_suffix(".weights"), model)
    pixels = make_random_pixels(model)

    x = convolve(pixels.transpose(2, 0, 1) / 255, model.weights, 1, dilation=2)
    x = convolve(apply_reorg3d(x * np.tanh(np.logaddexp(0, x)), 2), model.weights, 3, stride=2, dilation=3)
    expected_boxes, expected_scores = decode_new_coords(expit(convolve(x * expit(x), model.weights, 4)), scale_xy)

    xyxy, scores = reference.decode_heads(model, fyolo.load(cfg).forward(pixels))
    low, high = np.split(xyxy, 2, axis=1)
    np.testing.assert_allclose(np.hstack([(low + high) / 2, high - low]), expected_boxes, atol=1e-3)
    np.testing.assert_allclose(scores, expected_scores, atol=1e-3)
