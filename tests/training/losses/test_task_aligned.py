import pytest
import torch
from torch.nn import functional

from fyolo.model.architectures import build_architecture
from fyolo.training.batch import LabelCoverage
from fyolo.training.losses.candidates import Candidates
from fyolo.training.losses.task_aligned import TOP_K, assign_targets, task_aligned_loss
from tests.training.synthetic_dataset import CPU, make_targets

SIDE = 256
MODEL = build_architecture("m3", 2, SIDE, cm=0.25)
CANDIDATES = Candidates(MODEL, CPU.device)
STRIDES = 8 * 2**CANDIDATES.anchor


def predict_boxes(std=0.0):
    generator = torch.Generator().manual_seed(0)
    outputs = [torch.randn(2, *shape, generator=generator) * std for shape in MODEL.output_shapes]
    return CANDIDATES.decode_outputs([output.requires_grad_() for output in outputs])


@pytest.mark.parametrize(("side", "stride"), [(2, 8), (30, 8), (64, 16), (140, 32), (256, 32)])
def test_the_highest_score_is_on_the_head_that_matches_the_box_size(side, stride):
    low, high = 0.5 - side / SIDE / 2, 0.5 + side / SIDE / 2
    _, score = assign_targets(CANDIDATES, predict_boxes(), make_targets((1, 0, low, low, high, high)))
    assert not score[0].any()
    assert 0 < score[1].count_nonzero() <= TOP_K
    assert STRIDES[score[1].argmax()] == stride


def test_a_box_in_a_corner_is_assigned_to_cells_of_that_corner():
    _, score = assign_targets(CANDIDATES, predict_boxes(), make_targets((1, 0, 0.95, 0.95, 1, 1)))
    assert score[1].any()
    assert (CANDIDATES.center[score[1] > 0] > 0.95).all()


def test_nested_boxes_are_both_assigned():
    targets = make_targets((0, 0, 0.4, 0.4, 0.6, 0.6), (0, 1, 0.45, 0.45, 0.55, 0.55))
    target_index, score = assign_targets(CANDIDATES, predict_boxes(), targets)
    assert set(target_index[score > 0].tolist()) == {0, 1}


def test_the_class_term_is_torchs_cross_entropy_of_the_final_score():
    predicted, targets = predict_boxes(std=1), make_targets((0, 1, 0.1, 0.2, 0.5, 0.6), (1, 1, 0.6, 0.6, 0.7, 0.9))
    target_index, score = assign_targets(CANDIDATES, predicted, targets)
    probabilities = predicted.objectness.sigmoid()[..., None] * predicted.classes.sigmoid()
    labels = functional.one_hot(targets.class_id[target_index], 2) * score[..., None]
    expected = functional.binary_cross_entropy(probabilities, labels, reduction="sum") / score.sum()
    torch.testing.assert_close(task_aligned_loss(CANDIDATES, predicted, targets).classes, expected, rtol=1e-3, atol=0)


def test_a_rare_class_gets_a_larger_box_gradient():
    predicted = predict_boxes()
    boxes = [(0.125, 0.125, 0.375, 0.5), (0.625, 0.125, 0.875, 0.5)]
    targets = make_targets((0, 0, *boxes[0]), (0, 0, *boxes[1]), (1, 1, *boxes[0]))
    [gradient] = torch.autograd.grad(task_aligned_loss(CANDIDATES, predicted, targets).box, predicted.xyxy)
    frequent, rare = gradient.abs().sum((1, 2)) / torch.tensor([2, 1])
    assert rare / frequent == pytest.approx(2**0.25, rel=0.03)


def test_a_class_gets_no_gradient_in_a_tile_that_does_not_label_it():
    is_labeled = torch.ones(2, 4, 2, dtype=torch.bool)
    is_labeled[0, 1, 1] = False
    targets = make_targets((1, 1, 0.6, 0.1, 0.9, 0.4))._replace(
        coverage=LabelCoverage(torch.full((2, 2), 0.5), is_labeled)
    )
    predicted = predict_boxes(std=1)
    [gradient] = torch.autograd.grad(sum(task_aligned_loss(CANDIDATES, predicted, targets)), predicted.classes)
    expected = torch.zeros_like(gradient, dtype=torch.bool)
    expected[0, :, 1] = (CANDIDATES.center[:, 0] > 0.5) & (CANDIDATES.center[:, 1] < 0.5)
    assert torch.equal(gradient == 0, expected)
