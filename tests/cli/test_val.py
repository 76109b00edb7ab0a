import json
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import fyolo
from fyolo.data import open_dataset
from fyolo.errors import ImageError
from fyolo.evaluation import evaluate
from fyolo.model.builder import GraphBuilder
from fyolo.model.file import save_model
from tests.cli.runner import run_cli
from tests.data.factories import IMAGE, make_image, write_files
from tests.random_models import build_with_heads

SPECIAL_NAME = '$\\frac{ 犬 "[bold]\x1b[2J'


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    g = GraphBuilder()
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    save_model(
        replace(build_with_heads(g, [g.conv(0, 8, 5, 8)], (32, 40), classes=3), names=("tv", SPECIAL_NAME, "fox")), path
    )
    return path


@pytest.fixture
def data(model, tmp_path, monkeypatch):
    """A dataset labeled with the model's best box of two classes, under other ids and in another order."""
    monkeypatch.chdir(write_files(tmp_path, {"set/a.jpg": IMAGE}))
    detections = list(fyolo.load(model)("set/a.jpg", conf=0.005, max_det=100))
    best = {name: next(row.xyxy for row in detections if row.name == name) for name in ("tv", SPECIAL_NAME)}
    boxes = {70: best["tv"], 5: best[SPECIAL_NAME], 9: [0, 0, 50, 50]}
    labels = {
        "images": [{"id": "first", "file_name": "a.jpg"}],
        "categories": [{"id": 5, "name": SPECIAL_NAME}, {"id": 9, "name": "owl"}, {"id": 70, "name": "tvmonitor"}],
        "annotations": [
            {"image_id": "first", "category_id": category_id, "bbox": [left, top, right - left, bottom - top]}
            for category_id, (left, top, right, bottom) in boxes.items()
        ],
    }
    return write_files(tmp_path / "set", {"labels.json": labels})


def test_classes_are_matched_by_name_and_the_rest_reported(model, data):
    result = run_cli("val", "--model", model, "--data", data, "--json")
    [scores] = result.records
    assert {name: row["ap50_voc07"] for name, row in scores["per_class"].items()} == {
        SPECIAL_NAME: 1,
        "owl": 0,
        "tvmonitor": 1,
    }
    assert [scores[key] for key in ("map50_voc07", "map50", "map")] == pytest.approx([2 / 3] * 3)
    assert (result.exit_code, scores["unmatched"]) == (0, {"model": ["fox"], "data": ["owl"]})
    assert "fox" in result.stderr and "owl" in result.stderr


def test_table_and_output_files(model, data):
    result = run_cli("val", "--model", model, "--data", data, "--out", "out")
    assert ["mean", "3", *["66.7"] * 4] in [line.split() for line in result.stdout.splitlines()]
    assert "\x1b" not in result.stdout
    results = json.loads(Path("out/coco-results.json").read_text())
    assert {(row["image_id"], row["category_id"]) for row in results} == {("first", 5), ("first", 70)}
    assert json.loads(Path("out/scores.json").read_text())["map50"] == pytest.approx(2 / 3)
    assert [Image.open(path).format for path in Path("out").glob("precision-recall*")] == ["PNG"] * 2


def test_threshold_scores_are_printed_and_saved(model, data):
    result = run_cli("val", "--model", model, "--data", data, "--out", "out")
    thresholds = json.loads(Path("out/thresholds.json").read_text())
    assert thresholds == run_cli("val", "-m", model, "-d", data, "--json").records[0]["thresholds"]
    detections = fyolo.load(model)("set/a.jpg", max_det=100)
    assert thresholds["true_positives"] + thresholds["false_positives"] == sum(row.name != "fox" for row in detections)
    percents = [f"{100 * thresholds[key]:.1f}" for key in ("precision", "recall", "f1")]
    assert ["all", *percents] in [line.split()[:4] for line in result.stdout.splitlines()]
    assert thresholds["worst_images"][0]["path"] == str(data / "a.jpg")
    for name in ("thresholds.png", "confusion-matrix.png", "worst-images.jpg"):
        assert min(Image.open(Path("out", name)).size) > 100


def test_the_best_threshold_does_not_depend_on_conf_and_reproduces_its_scores(model, data):
    best = fyolo.val(model, data, conf=1, out="out").thresholds.overall.best
    assert fyolo.val(model, data, conf=best.conf).thresholds.overall == (best, best)


def test_settings_reach_the_detector(model, data):
    assert run_cli("val", "--model", model, "--data", data, "--json", "--conf", 1).records[0]["map50"] == 0


def test_unreadable_images_are_reported_and_skipped(model, data):
    labels = json.loads((data / "labels.json").read_text())
    labels["images"] += [{"id": name, "file_name": name} for name in ("cut.jpg", "empty.jpg", "gone.jpg")]
    write_files(data, {"labels.json": labels, "cut.jpg": make_image()[:-300], "empty.jpg": b""})
    result = run_cli("val", "--model", model, "--data", data, "--json", "--split", "train")
    assert (result.exit_code, result.records[0]["images"], result.records[0]["left_out"]) == (1, 1, 3)
    assert all(name in result.stderr for name in ("cut.jpg", "empty.jpg", "gone.jpg"))
    dataset = open_dataset(data)
    with pytest.raises(ImageError, match=r"cut\.jpg"):
        evaluate(fyolo.load(model), dataset.split(), dataset.names)


def test_the_papers_model_reproduces_its_voc_score(shared):
    cfg = shared / "models/yolo-lite/tiny-yolov2-trial3-noBatch.cfg"
    result = run_cli(
        "val", "--model", cfg, "--names", "voc", "--data", shared / "data/voc07", "--split", "test", "--json"
    )
    assert (result.exit_code, result.records[0]["images"]) == (0, 1561)
    assert result.records[0]["map50_voc07"] == pytest.approx(0.311, abs=0.005)


def test_yolo_fastest_reproduces_its_voc_score(shared):
    detector = fyolo.load(shared / "models/darknet/yolo-fastest-voc.cfg", names="voc")
    dataset = open_dataset(shared / "data/voc07")
    assert evaluate(detector, dataset.split("test"), dataset.names).map50_voc07 == pytest.approx(0.560, abs=0.007)


def test_the_papers_coco_model_scores_as_in_pycocotools(shared, tmp_path):
    cfg, data = shared / "models/yolo-lite/coco.cfg", shared / "data/coco-val"
    [scores] = run_cli("val", "--model", cfg, "--names", "coco", "--data", data, "--json", "--out", tmp_path).records
    ground_truth = COCO(data / "annotations/instances_val2017.json")
    official = COCOeval(ground_truth, ground_truth.loadRes(str(tmp_path / "coco-results.json")), "bbox")
    official.evaluate(), official.accumulate(), official.summarize()
    assert scores["map50"] == pytest.approx(0.124, abs=0.005)
    actual = [scores[key] for key in ("map", "map50", "map75", "map_small", "map_medium", "map_large")]
    assert actual == pytest.approx(official.stats[:6], abs=1e-9)
