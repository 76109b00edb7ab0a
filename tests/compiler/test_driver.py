import numpy as np
import pytest

from fyolo.compiler.targets import TARGETS, get_host_target, list_runnable_targets
from fyolo.model import int8_reference, reference
from fyolo.model.architectures import build_architecture
from fyolo.model.builder import GraphBuilder
from fyolo.runtime.native import NativeEngine
from tests.compiler.assertions import (
    assert_heads_match,
    assert_matches_reference,
    both_precisions,
    set_cache_budgets,
)
from tests.compiler.target_runner import TARGET_RUNNERS, every_target
from tests.random_models import (
    build_with_outputs,
    calibrate_on_noise,
    make_random_model,
    make_random_pixels,
    randomize_weights,
)

BUDGETS = [(1 << 18, 1 << 18), (0, 1), (2000, 5000), (0, 20_000)]


def test_every_target_has_a_runner_unless_it_needs_a_newer_cpu():
    assert {runner.target.name for runner in TARGET_RUNNERS} >= TARGETS.keys() - {"avx512", "avx2-vnni"}


@every_target
@both_precisions
@pytest.mark.parametrize("case", range(3))
def test_random_graphs_match_the_references(runner, precision, case, monkeypatch):
    set_cache_budgets(monkeypatch, *BUDGETS[case])
    assert_matches_reference(
        runner, calibrate_on_noise(make_random_model(100 * TARGET_RUNNERS.index(runner) + case)), precision
    )


@both_precisions
@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_match_in_process_for_any_thread_count(seed, precision, monkeypatch):
    set_cache_budgets(monkeypatch, *BUDGETS[seed % len(BUDGETS)])
    model, targets = calibrate_on_noise(make_random_model(seed + 50)), list_runnable_targets()
    engine = NativeEngine(model, get_host_target(targets[seed % len(targets)]), precision, threads=1 + seed % 5)
    for pixels in (make_random_pixels(model, 1), make_random_pixels(model, 2)):
        assert_heads_match(engine.forward(pixels), model, pixels, precision)


@every_target
@both_precisions
def test_tensors_with_several_kinds_of_consumer(runner, precision, monkeypatch):
    set_cache_budgets(monkeypatch, 0, 1)
    g = GraphBuilder()
    x = g.conv(0, 12, 3, activation="leaky")
    pooled, convolved = g.maxpool(x, 3, 1), g.conv(x, 12, 3)  # one pads with its lowest value and one with zero
    halved = g.maxpool(g.conv(x, 6, 3), 2, 2)
    summed = g.add(convolved, pooled, "relu")
    concatenated = g.concat(g.slice(summed, 1, 7), g.upsample(halved), x)
    image_concat = g.concat(g.maxpool(0, 2, 1), 0)
    heads = [x, pooled, halved, summed, g.add(x, x), concatenated, concatenated, image_concat]
    assert_matches_reference(runner, build_with_outputs(g, heads, (10, 14)), precision)


@both_precisions
@pytest.mark.parametrize(("arch", "imgsz"), [("yolo-lite", "96x160"), ("m2", "72x136"), ("mobilenetv1-ssd", "75x101")])
def test_real_architectures_match_the_references(arch, imgsz, precision):
    model = calibrate_on_noise(
        randomize_weights(build_architecture(arch, 3, imgsz, cm=0.25 if "ssd" in arch else None))
    )
    pixels = make_random_pixels(model, 1)
    assert_heads_match(NativeEngine(model, get_host_target(), precision).forward(pixels), model, pixels, precision)


@pytest.mark.parametrize("seed", range(20))
def test_the_integer_reference_is_close_to_fp32(seed):
    model = calibrate_on_noise(make_random_model(seed))
    pixels = make_random_pixels(model)
    for rounded, exact in zip(int8_reference.forward(model, pixels), reference.forward(model, pixels), strict=True):
        assert np.linalg.norm(rounded - exact) < 0.08 * np.linalg.norm(exact)
