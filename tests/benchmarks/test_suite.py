from dataclasses import replace

import numpy as np
import pytest

import fyolo
from benchmarks.suite import tables
from benchmarks.suite.baselines import BASELINES, build_variants
from benchmarks.suite.baselines.original_files import OriginalFile
from benchmarks.suite.baselines.variant import Runner, Variant
from benchmarks.suite.cases import CANDIDATE_BOX_COUNT, CASES, Case, Directories, bias_heads, load_frame, resize_image
from benchmarks.suite.pipeline import Pipeline
from benchmarks.suite.runner import Result, run_benchmark
from benchmarks.suite.sections import SECTIONS
from fyolo.model import reference
from fyolo.model.builder import GraphBuilder
from fyolo.model.heads import box_iou
from tests.random_models import build_with_heads, calibrate_on_noise


def build_small_model(kind="yolo"):
    builder = GraphBuilder()
    x = builder.maxpool(builder.conv(0, 16, 3, activation="leaky"), 2, 2)
    x = builder.add(builder.conv(builder.conv(x, 16, 3, groups=16, activation="relu6"), 16), x, "relu")
    low_resolution = builder.conv(x, 16, 3, 2, activation="relu")
    return bias_heads(
        build_with_heads(
            builder,
            [low_resolution, builder.slice(builder.concat(builder.upsample(low_resolution), x), 8, 32)],
            (32, 48),
            3,
            kind,
        )
    )


def test_every_baseline_matches_the_reference_in_every_precision(tmp_path):
    model = calibrate_on_noise(build_small_model())
    variants = [
        variant for baseline in BASELINES for variant in build_variants(baseline, model, ("fp32", "int8"), tmp_path)
    ]
    result = run_benchmark(model, {"int8": fyolo.load(model)}, variants, runs=1, time_frames=True)
    assert result.rejected == []
    assert set(result.baseline_ms) == {
        f"{baseline} {precision}" for baseline in BASELINES.values() for precision in ("fp32", "int8")
    }


def test_baseline_with_wrong_outputs_is_rejected(tmp_path):
    model = build_small_model()
    zeros = [np.zeros(shape, "f") for shape in model.output_shapes]
    broken_variant = Variant(
        "Idle", "int8", "", Runner(np.zeros(model.shapes[0], np.uint8), lambda: zeros, lambda: None)
    )
    result = run_benchmark(
        model, {}, [broken_variant, *build_variants("litert", model, ("fp32",), tmp_path)], runs=1, time_frames=False
    )
    assert (list(result.baseline_ms), len(result.rejected)) == (["LiteRT fp32"], 1)


@pytest.mark.parametrize("kind", ["yolo", "region", "ssd"])
def test_baseline_pipeline_matches_native_detections(tmp_path, monkeypatch, kind):
    model = build_small_model(kind)
    rgb = resize_image(load_frame(), model.imgsz)
    assert (
        abs((reference.decode_heads(model, reference.forward(model, rgb))[1] > 0.25).sum() - CANDIDATE_BOX_COUNT) <= 1
    )
    pipeline = Pipeline(model, next(build_variants("openvino", model, ("fp32",), tmp_path)).runner)
    monkeypatch.setattr("benchmarks.suite.pipeline.DEFAULT_IOU", 0.0)
    disjoint_count = len(pipeline(rgb)[0])
    # Disable NMS: fyolo clips boxes before NMS and the baseline pipeline does not, so they could suppress differently.
    monkeypatch.setattr("benchmarks.suite.pipeline.DEFAULT_IOU", 1.0)
    (xyxy, scores, class_ids), detections = pipeline(rgb), fyolo.load(model)(rgb, iou=1, pixel_format="rgb")
    assert disjoint_count < len(detections)
    np.testing.assert_allclose(scores, detections.confidence, atol=1e-4)
    np.testing.assert_allclose(xyxy.clip(0, model.imgsz[::-1] * 2), detections.xyxy, atol=0.01)
    assert class_ids.tolist() == detections.class_id.tolist()


@pytest.mark.parametrize("name", ["YOLOv8n@320", "YOLO26n@320", "NanoDet-Plus@320", "PicoDet-S@320", "YOLOX-nano@416"])
def test_baseline_finds_the_astronaut_with_an_original_file(shared, tmp_path, name):
    original = OriginalFile.from_case(CASES[name], Directories(shared / "models", tmp_path))
    _, network = next(original.load_networks(["onnxruntime"]))
    xyxy, scores, class_ids = original.family.detect_boxes(network, original.size, load_frame()[..., ::-1].copy())
    assert class_ids[0] == 0 and scores[0] > 0.7
    assert box_iou(xyxy[0], [[20, 14, 456, 476]]) > 0.9


def test_fp32_is_compared_with_fp32_and_int8_with_any_precision():
    baseline_ms = {"A fp32": 8.0, "A bf16": 4.0}
    results = {"a": Result(1, {"fp32": 4, "int8": 2}, baseline_ms), "b": Result(1, {"fp32": 1, "int8": 8}, baseline_ms)}
    assert "**4.00x** |\n| Lowest |  |  |  | 2.00x |" in tables.compare_fp32(results)
    assert "**1.00x** |\n| Lowest |  |  |  | 0.50x |" in tables.compare_int8(results)


@pytest.mark.parametrize("name", ["papers", "threads"])
def test_section_runs_end_to_end(tmp_path, name):
    section = replace(SECTIONS[name], cases=[Case("Small", "32", "m1", {"cm": 0.25})], precisions=("fp32", "int8"))
    assert (
        section.run_and_report(Directories(tmp_path, tmp_path), runs=1).count("| Small@32 ")
        == {"papers": 3, "threads": 2}[name]
    )
