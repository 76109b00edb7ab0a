from functools import cache
from typing import NamedTuple

import numpy as np
import pytest

from fyolo.compiler.kernels.nms import RESULT_WORDS
from fyolo.compiler.kernels.postprocess import COUNT_OFFSET, PostprocessProgram
from fyolo.compiler.targets import get_host_target
from fyolo.model import reference
from fyolo.model.builder import GraphBuilder
from fyolo.model.heads import BOX_FIELD_COUNT, Decoder, Head
from fyolo.model.model import Model
from fyolo.model.preprocessing import compute_placement
from fyolo.runtime.postprocess import Postprocessor
from tests.compiler.target_runner import OutputBuffer, every_target

IMGSZ, FRAME = (24, 40), (480, 640)
PLACEMENT = compute_placement(FRAME, IMGSZ, "letterbox")
ANCHORS = {"yolo": ((6, 9), (20, 14)), "region": ((1, 1.5), (3, 2), (2, 2)), "ssd": ((0.3, 0.4),)}
KINDS = tuple(ANCHORS)


class Request(NamedTuple):
    conf: float = 0.25
    iou: float = 0.45
    max_det: int = 300
    classes: list[int] | None = None


REQUESTS = [
    Request(),
    Request(0.005, max_det=40),
    Request(0, 1, 10**9),
    Request(1),
    Request(0.1, 0),
    Request(0.05, classes=[0]),
    Request(classes=[]),
]


@cache
def create_postprocessor(kinds, classes):
    g = GraphBuilder()
    nodes = [g.conv(0, len(ANCHORS[kind]) * (BOX_FIELD_COUNT + classes), 1, 8 + 2 * n) for n, kind in enumerate(kinds)]
    heads = tuple(
        Head.from_kind(g.add_output(node), kind, ANCHORS[kind], 1.1) for node, kind in zip(nodes, kinds, strict=True)
    )
    model = Model(g.graph, IMGSZ, Decoder(heads, classes))
    return model, Postprocessor(model, get_host_target())


def make_random_heads(model, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.normal(0, 1.5, shape).astype(np.float32) for shape in model.output_shapes]


def run_postprocessor(postprocessor, heads, request):
    for destination, head in zip(postprocessor.buffers.heads, heads, strict=True):
        destination[...] = head
    return postprocessor(FRAME, PLACEMENT, *request)


def postprocess_reference(model, heads, request):
    fractions, scores = reference.decode_heads(model, heads)
    top, left, height, width = PLACEMENT
    pixels = (fractions.reshape(-1, 2, 2) * IMGSZ[::-1] - (left, top)) / (width, height) * FRAME[::-1]
    xyxy = pixels.clip(0, FRAME[::-1])
    areas = (xyxy[:, 1] - xyxy[:, 0]).prod(1)
    kept, kept_anchors = [], [[] for _ in range(model.class_count)]
    for index in np.argsort(-scores, axis=None, kind="stable"):
        anchor, class_id = divmod(index, model.class_count)
        if (
            scores[anchor, class_id] > request.conf
            and areas[anchor]
            and (request.classes is None or class_id in request.classes)
        ):
            box, others = xyxy[anchor], xyxy[kept_anchors[class_id]]
            intersection = (np.minimum(box[1], others[:, 1]) - np.maximum(box[0], others[:, 0])).clip(0).prod(1)
            if (
                intersection / (areas[anchor] + areas[kept_anchors[class_id]] - intersection) <= request.iou + 1e-9
            ).all():
                kept_anchors[class_id].append(anchor)
                kept.append([*box.ravel(), scores[anchor, class_id], class_id])
    return np.reshape(kept[: request.max_det], (-1, 6))


def assert_same_boxes(detections, expected):
    """Compare `detections` with `expected`. Nearly equal scores may be in either order."""
    detections = np.column_stack(detections)
    assert detections.shape == expected.shape
    np.testing.assert_allclose(detections[:, 4], expected[:, 4], rtol=1e-4)
    for index, row in enumerate(detections):
        near = expected[max(0, index - 3) : index + 4]
        assert np.isclose(near, row, rtol=1e-4, atol=[0.02] * 4 + [0, 0]).all(1).any(), row


@pytest.mark.parametrize("classes", [1, 3, 16, 21])
@pytest.mark.parametrize("kind", KINDS)
def test_each_head_kind_matches_the_reference_decode_and_nms(kind, classes):
    model, postprocessor = create_postprocessor((kind,), classes)
    heads = make_random_heads(model, classes)
    for request in REQUESTS:
        assert_same_boxes(
            run_postprocessor(postprocessor, heads, request), postprocess_reference(model, heads, request)
        )
    assert (
        0
        < len(postprocess_reference(model, heads, Request(0.1, 0)))
        < len(postprocess_reference(model, heads, Request(0.1, 1)))
    )


@pytest.mark.parametrize("kind", KINDS)
def test_ties_are_ordered_by_anchor_then_class(kind):
    model, postprocessor = create_postprocessor((kind,), 3)
    heads = [np.zeros_like(head) for head in make_random_heads(model)]
    detections = np.column_stack(run_postprocessor(postprocessor, heads, Request(0.1)))
    np.testing.assert_allclose(detections, postprocess_reference(model, heads, Request(0.1)), atol=0.01)
    assert detections[:3, 5].tolist() == [0, 1, 2]


@pytest.mark.parametrize("kind", KINDS)
def test_a_score_of_one_passes_every_threshold_below_one(kind):
    model, postprocessor = create_postprocessor((kind,), 3)
    (head,) = make_random_heads(model)
    head[1, 2, :8] = [0, 0, 0, 0, -90 if kind == "ssd" else 90, -90, 90, -90]
    _, confidence, class_id = run_postprocessor(postprocessor, [head], Request(0.99999))
    assert confidence.tolist() == [1] and class_id.tolist() == [1]
    assert len(run_postprocessor(postprocessor, [head], Request(1))[0]) == 0


def corrupt_heads(heads, seed):
    rng = np.random.default_rng(seed)
    values = np.float32([np.nan, -np.nan, np.inf, -np.inf, 3e38, -3e38])
    return [np.where(rng.random(head.shape) < 0.1 * seed, rng.choice(values, head.shape), head) for head in heads]


def assert_valid_detections(xyxy, confidence, class_id, classes):
    assert ((xyxy[:, :2] >= 0) & (xyxy[:, :2] < xyxy[:, 2:]) & (xyxy[:, 2:] <= FRAME[::-1])).all()
    assert ((confidence > 0) & (confidence <= 1)).all() and (np.diff(confidence) <= 0).all()
    assert set(class_id) <= set(range(classes))


@pytest.mark.parametrize("kind", KINDS)
def test_a_head_of_nans_gives_no_boxes(kind):
    model, postprocessor = create_postprocessor((kind,), 3)
    assert (
        len(run_postprocessor(postprocessor, [head * np.nan for head in make_random_heads(model)], Request(0))[0]) == 0
    )


@every_target
def test_every_target_matches_the_host_and_handles_non_finite_values(runner):
    model, postprocessor = create_postprocessor(KINDS, 21)
    program, clean = PostprocessProgram.from_model(model, runner.target), make_random_heads(model)
    cases = [(clean, request) for request in REQUESTS] + [
        (corrupt_heads(clean, seed), Request(0)) for seed in (1, 3, 10)
    ]
    calls = []
    for heads, request in cases:
        run_postprocessor(postprocessor, heads, request)  # which lays out the arguments
        buffers, result_bytes = (
            postprocessor.buffers,
            min(request.max_det, model.candidate_count * model.class_count) * RESULT_WORDS * 4,
        )
        settings = OutputBuffer(COUNT_OFFSET + 4, bytes(buffers.settings_bytes[:COUNT_OFFSET]))
        calls.append(
            [
                buffers.raw.bytes.copy(),
                settings,
                buffers.thresholds.copy(),
                OutputBuffer(program.scratch_bytes),
                OutputBuffer(result_bytes),
            ]
        )
    for (heads, request), runs in zip(cases, runner.run(program, "boxes", calls), strict=True):
        for settings, _, results in runs:
            rows = results.view(np.float32).reshape(-1, RESULT_WORDS)[: settings.view(np.int32)[-1]]
            detections = rows[:, :4], rows[:, 4], rows[:, 5].view(np.int32)
            assert_valid_detections(*detections, model.class_count)
            if heads is clean:
                np.testing.assert_allclose(
                    np.column_stack(detections), np.column_stack(run_postprocessor(postprocessor, heads, request)), 1e-5
                )


def test_heads_of_different_kinds_and_sizes_are_suppressed_together():
    model, postprocessor = create_postprocessor(KINDS, 21)
    heads = make_random_heads(model)
    for request in REQUESTS:
        assert_same_boxes(
            run_postprocessor(postprocessor, heads, request), postprocess_reference(model, heads, request)
        )
