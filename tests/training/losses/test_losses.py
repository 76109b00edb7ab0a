import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask

from fyolo.errors import OptionError
from fyolo.model import reference
from fyolo.model.architectures import build_architecture
from fyolo.training.losses import choose_loss
from fyolo.training.losses.box_ops import box_iou
from fyolo.training.losses.candidates import Candidates
from fyolo.training.losses.common import select_highest_priority
from fyolo.training.losses.multibox import match_priors
from fyolo.training.losses.quality import assign_targets
from tests.random_models import make_random_model, make_random_pixels, replace_box_coder
from tests.training.synthetic_dataset import CPU, make_targets

CASES = [
    ("yolo-lite", "quality"),
    ("yolo-lite", "region"),
    ("m1", "quality"),
    ("m1", "region"),
    ("mobilenetv1-ssd", None),
    ("m3", None),
]


def create_zero_outputs(model, batch=2):
    return [torch.zeros(batch, *shape, requires_grad=True) for shape in model.output_shapes]


@pytest.mark.parametrize("seed", range(12))
def test_candidates_are_the_references_boxes(seed):
    model = make_random_model(seed)
    outputs = [output.clip(-5, 5) for output in reference.forward(model, make_random_pixels(model))]
    candidates = Candidates(model, CPU.device)
    predicted = candidates.decode_outputs([torch.from_numpy(output)[None] for output in outputs])
    np.testing.assert_allclose(predicted.xyxy[0], reference.decode_heads(model, outputs)[0], rtol=1e-4, atol=1e-4)
    indices = candidates.get_indices(candidates.cell[:, None]).gather(1, candidates.anchor[:, None])
    assert indices.flatten().tolist() == list(range(model.candidate_count))


def test_iou_is_pycocotools():
    xywh = np.random.default_rng(0).random((20, 4))
    xyxy = torch.from_numpy(np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]]))
    np.testing.assert_allclose(box_iou(xyxy[:, None], xyxy)[0], mask.iou(xywh, xywh, [0] * 20), atol=1e-5)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 3))))
def test_each_slot_goes_to_its_first_highest_claim(claims):
    slot, priority = torch.tensor(claims).reshape(-1, 2).T
    expected = [max(range(len(claims)), key=lambda i: (slot[i] == s, priority[i])) for s in slot.unique()]
    assert select_highest_priority(slot, priority).tolist() == expected


@pytest.mark.parametrize(("scale_xy", "cells"), [(1, [[1, 2]]), (2, [[0, 2], [1, 2], [1, 3]])])
def test_a_box_is_assigned_only_to_cells_that_can_predict_its_center(scale_xy, cells):
    model = replace_box_coder(
        build_architecture("yolo-lite", 1, 128), anchors=((0.1, 0.1), (1, 1), (9, 9), (9, 9), (9, 9)), scale_xy=scale_xy
    )
    candidates = Candidates(model, CPU.device)
    boxes = candidates.decode_outputs(create_zero_outputs(model)).xyxy.flatten(0, 1)
    slot, _ = assign_targets(candidates, boxes, make_targets((1, 0, 0.2, 0.6, 0.4, 0.8)))
    assert candidates.cell[slot - candidates.count].tolist() == cells
    assert set(candidates.anchor[slot - candidates.count].tolist()) == {1}


def test_the_region_loss_has_darknets_deltas():
    model = replace_box_coder(
        build_architecture("yolo-lite", 2, 64), anchors=((0.1, 0.1), (0.8, 0.8), (9, 9), (9, 9), (9, 9))
    )
    [output] = create_zero_outputs(model, 1)
    candidates = Candidates(model, CPU.device)
    targets = make_targets((0, 1, 0.55, 0.1, 0.85, 0.5))  # center (1.4, 0.6) and size 0.6 by 0.8, in cells
    sum(choose_loss(model, "region")(candidates, candidates.decode_outputs([output]), targets)).backward()
    deltas, scale, slope = -output.grad.reshape(2, 2, 5, 7), 2 - 0.3 * 0.4, 0.25
    box = [scale * -0.1 * slope, scale * 0.1 * slope, scale * math.log(0.6 / 0.8), 0]
    assert deltas[0, 1, 1].tolist() == pytest.approx([*box, 5 * 0.5 * slope, -0.5, 0.5], abs=1e-5)
    assert deltas[1, 0, 1].tolist() == pytest.approx([0, 0, 0, 0, -0.5 * slope, 0, 0])


def test_multibox_takes_the_three_hardest_negatives_and_the_nearest_prior_of_a_tiny_box():
    model = build_architecture("mobilenetv1-ssd", 2, 160, cm=0.25)
    candidates, targets = Candidates(model, CPU.device), make_targets((0, 1, 0.74, 0.34, 0.76, 0.36))
    [positive], _ = match_priors(candidates, targets)
    assert (candidates.cell[positive].tolist(), candidates.anchor[positive]) == ([7, 3], 0)
    predicted = candidates.decode_outputs(create_zero_outputs(model, 1))
    background = torch.arange(float(candidates.count))[None].div(100).requires_grad_()
    sum(choose_loss(model, None)(candidates, predicted._replace(objectness=background), targets)).backward()
    assert background.grad[0].nonzero().flatten().tolist() == [0, 1, 2, positive]


@pytest.mark.parametrize("rows", [[], [(0, 0, 0, 0, 1, 1), (1, 0, 0.999, 0.999, 1, 1), (1, 0, 0.999, 0.999, 1, 1)]])
@pytest.mark.parametrize(("arch", "loss"), CASES)
def test_no_boxes_and_extreme_boxes_give_finite_gradients(arch, loss, rows):
    model = build_architecture(arch, 1, (64, 96))
    candidates, outputs = Candidates(model, CPU.device), create_zero_outputs(model)
    sum(choose_loss(model, loss)(candidates, candidates.decode_outputs(outputs), make_targets(*rows))).backward()
    gradients = torch.cat([output.grad.flatten() for output in outputs])
    assert gradients.isfinite().all()
    assert gradients.any()


def test_a_loss_must_suit_the_heads():
    with pytest.raises(OptionError, match="Choose from: quality, region"):
        choose_loss(build_architecture("m1", 1), "multibox")
