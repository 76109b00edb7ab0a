"""A network that skips rows gives the boxes of a dense run, bit for bit."""

import numpy as np
import pytest

from fyolo.compiler.driver import plan_network
from fyolo.compiler.kernels.row_mask import RowSkippingKernel
from fyolo.compiler.targets import get_host_target
from fyolo.model import int8_reference
from fyolo.model.builder import GraphBuilder
from fyolo.model.heads import Decoder, DflBoxCoder, DistanceBoxCoder, Head, SigmoidScoreCoder
from fyolo.model.model import Model
from fyolo.model.ops import Requantize
from fyolo.model.preprocessing import compute_placement
from fyolo.runtime.native import NativeEngine
from fyolo.runtime.postprocess import Postprocessor, split_heads
from tests.compiler.assertions import assert_heads_match, set_cache_budgets
from tests.compiler.target_runner import TARGET_RUNNERS, OutputBuffer
from tests.random_models import build_with_heads, calibrate_on_noise, make_random_pixels, randomize_weights

IMGSZ = 54, 28


def build_decoupled_model(has_objectness=False, class_count=21, has_float_head=False):
    """Return a model with two heads, whose box and class branches are separate, as in YOLOv8 and YOLOX."""
    g, heads = GraphBuilder(), []
    box_coder = DistanceBoxCoder() if has_objectness else DflBoxCoder(4)
    fine = g.conv(0, 16, 3, 2, activation="leaky")
    for x in (fine, g.conv(fine, 24, 3, 2, activation="leaky")):
        box_features, class_features = (
            g.conv(g.conv(x, 16, 3, activation="leaky"), 16, 3, groups=groups, activation="leaky") for groups in (1, 16)
        )
        objectness = [g.conv(box_features, 1)] * has_objectness
        parts = [g.conv(box_features, box_coder.field_count), *objectness, g.conv(class_features, class_count)]
        if has_float_head:
            parts = [g.append_node(Requantize((part,), "float32")) for part in parts]
        score_coder = SigmoidScoreCoder("objectness" if has_objectness else None)
        heads.append(Head(g.add_output(g.concat(*parts)), box_coder, score_coder))
    return calibrate_on_noise(randomize_weights(Model(g.graph, IMGSZ, Decoder(tuple(heads), class_count))))


def build_coupled_model(kind="yolo", class_count=12):
    g = GraphBuilder()
    model = build_with_heads(g, [g.conv(0, 16, 3, 2, activation="leaky")], IMGSZ, class_count, kind)
    model.weights["2.bias"].reshape(2, -1)[:, -1] = 8  # one class is certain, so objectness decides the scores
    return calibrate_on_noise(model)


MODELS = {
    "class gate": build_decoupled_model,
    "one class in float32": lambda: build_decoupled_model(class_count=1, has_float_head=True),
    "objectness branch": lambda: build_decoupled_model(has_objectness=True),
    "objectness filters": build_coupled_model,
    "softmax": lambda: build_coupled_model("region"),
}


def get_masks(heads_bytes, layout):
    return [
        heads_bytes[offset:][: 4 * layout.shapes[index].height].view(np.int32).astype(bool)
        for index, offset in layout.mask_offsets.items()
    ]


@pytest.mark.parametrize(
    ("name", "precision", "threads"),
    [*((name, "int8", 1) for name in MODELS), ("class gate", "fp32", 2), ("objectness filters", "fp32", 1)],
)
def test_boxes_equal_those_of_a_dense_run(name, precision, threads, monkeypatch):
    set_cache_budgets(monkeypatch, 1 << 10, 8 << 10)
    model, target = MODELS[name](), get_host_target()
    engine = NativeEngine(model, target, precision, threads)
    dense, sparse = Postprocessor(model, target), Postprocessor(model, target, engine.heads_layout)
    pixels, placement = make_random_pixels(model, 1), compute_placement(IMGSZ, IMGSZ, "stretch")
    dense_heads = engine.forward(pixels)
    assert_heads_match(dense_heads, model, pixels, precision)
    for buffer, head in zip(dense.buffers.heads, dense_heads, strict=True):
        buffer[...] = head
    scores = dense(IMGSZ, placement, 0, 1, 1000, None)[1]
    marked_fractions = []
    for conf in (0, *map(float, scores[[300, 20, 3, 1]]), 1):
        engine.forward(make_random_pixels(model, 2))  # leaves another image's values in every skipped row
        sparse.buffers.raw.bytes[:] = 0x7F
        engine.run(pixels.ctypes.data, sparse.buffers.raw.address, conf)
        np.testing.assert_equal(*(decode(IMGSZ, placement, conf, 1, 1000, None) for decode in (sparse, dense)))
        marked_fractions.append(np.concatenate(get_masks(sparse.buffers.raw.bytes, engine.heads_layout)).mean())
    assert marked_fractions[0] == 1 and 0 < marked_fractions[-2] < 1 and marked_fractions[-1] == 0


@pytest.mark.parametrize(
    "runner",
    [runner for runner in TARGET_RUNNERS if runner.name in ("sse4", "neon", "wasm")],
    ids=lambda runner: runner.name,
)
def test_marked_rows_match_the_reference_on_other_targets(runner):
    model = build_decoupled_model()
    pixels, network = make_random_pixels(model, 1), plan_network(model, runner.target, "int8", skip_rows=True)
    layout, expected_heads = network.heads_layout, int8_reference.forward(model, pixels)
    row_maxima = [head[..., model.heads[0].class_offset :].max((1, 2)) for head in expected_heads]
    min_logit = np.median(row_maxima[0])
    heads = OutputBuffer(layout.size, bytes(layout.min_logit_offset) + np.float32(min_logit).tobytes())
    call = [pixels, heads, OutputBuffer(network.workspace_bytes), network.constants.bytes]
    for heads_bytes, _ in runner.run(network.program, "network", [call])[0]:
        actual_heads, masks = split_heads(heads_bytes.view(np.float32), layout.shapes), get_masks(heads_bytes, layout)
        for actual, expected, mask, maxima in zip(actual_heads, expected_heads, masks, row_maxima, strict=True):
            np.testing.assert_array_equal(mask, maxima >= min_logit - 0.01)
            np.testing.assert_array_equal(actual, expected * mask[:, None, None])


def test_only_the_box_branch_is_deferred():
    model = build_decoupled_model()
    network = plan_network(model, get_host_target(), "int8", skip_rows=True)
    deferred_macs = sum(
        network.layers[index].macs
        for index in {
            step.layer
            for (task,) in network.program.phases
            for step in task
            if isinstance(step.routine, int) and isinstance(network.program.kernels[step.routine], RowSkippingKernel)
        }
    )
    assert deferred_macs == sum(
        cell_count * 16 * (9 * channels + 9 * 16 + 16) for cell_count, channels in ((27 * 14, 16), (14 * 7, 24))
    )


@pytest.mark.parametrize(
    "model", [build_coupled_model("ssd"), build_coupled_model(class_count=2)], ids=["ssd", "narrow"]
)
def test_a_head_with_nothing_to_skip_has_no_gate(model):
    assert plan_network(model, get_host_target(), "int8", skip_rows=True).heads_layout.gated_indices == ()
