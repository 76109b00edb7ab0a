from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import fyolo
from fyolo.data import open_dataset
from fyolo.model.builder import GraphBuilder
from fyolo.model.opening import open_model
from fyolo.quantization import calibrate, calibrate_if_accurate
from fyolo.quantization.accuracy import AccuracyDrop
from fyolo.quantization.calibration import sample_evenly
from tests.random_models import build_with_heads, calibrate_on_noise
from tests.training.synthetic_dataset import COLORS, make_shape_samples

NAMES = tuple(COLORS)


@pytest.mark.parametrize(("int8", "kept"), [(0.52, True), (0.491, True), (0.489, False)])
def test_calibration_is_kept_if_map50_drops_at_most_one_point(tmp_path, monkeypatch, int8, kept):
    g = GraphBuilder()
    model = calibrate_on_noise(
        build_with_heads(g, [g.conv(0, 8, 3, 2, activation="leaky")], (16, 16), names=NAMES, notes={"a": "b"})
    )
    samples = make_shape_samples(tmp_path)

    def evaluate(detector, val, names):
        return SimpleNamespace(samples=val, map50=int8 if "int8" in detector.engine.detail else 0.5)

    monkeypatch.setattr("fyolo.quantization.accuracy.evaluate", evaluate)
    result = calibrate_if_accurate(model, samples[:9], samples[9:], NAMES)
    assert (result.calibration is not None) == kept
    if not kept:
        np.testing.assert_equal(result.weights, model.weights)
    assert result.int8_report.startswith("calibrated on 9 images" if kept else "not calibrated")
    assert f"3 images is 50.0 in fp32 and {100 * int8:.1f} in INT8" in result.int8_report
    assert result.notes["a"] == "b"


def test_a_graph_that_int8_cannot_run_stays_fp32(tmp_path):
    g = GraphBuilder()
    model, samples = (
        build_with_heads(g, [g.concat(g.conv(0, 4, 3), 0)], (16, 16), names=NAMES),
        make_shape_samples(tmp_path),
    )
    result = calibrate_if_accurate(model, samples, samples, NAMES)
    assert result.calibration is None
    assert "cannot concatenate" in result.int8_report


def test_yolo_fastest_keeps_its_accuracy(shared):
    """Depthwise layers with leaky ReLU are the hard case: plain extremes cost this model nearly four points."""
    model, data = (
        open_model(shared / "models/darknet/yolo-fastest-voc.cfg", names="voc"),
        open_dataset(shared / "data/voc07"),
    )
    result = calibrate(model, [sample.path for sample in data.split("train")])
    assert AccuracyDrop.from_samples(result, data.split("val"), data.names).map50_points < 1.5

    detectors = [fyolo.load(each) for each in (model, replace(result, calibration=None), result)]
    images = [
        detectors[0].preprocess_image(path) for path in sample_evenly([sample.path for sample in data.split("val")], 64)
    ]
    source, fp32, int8 = (np.stack([each.forward(pixels)[0][..., 4::25] for pixels in images]) for each in detectors)
    np.testing.assert_allclose(fp32, source, atol=1e-2)
    # This is 0.46 to 0.55, depending on the CPU and the images.
    # Without bias corrections it is 0.69, and without equalization 1.85.
    assert np.sqrt(np.square(int8 - source)[source > -2].mean()) < 0.62
