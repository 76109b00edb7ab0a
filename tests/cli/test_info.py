from dataclasses import replace

from fyolo.model.file import load_model, save_model
from tests.cli.runner import run_cli
from tests.model.darknet.factories import YOLO, write_cfg
from tests.model.onnx.factories import build_yolox, save_file
from tests.model.test_file import VERSION_1


def test_the_papers_model(shared):
    cfg = shared / "models/yolo-lite/tiny-yolov2-trial3-noBatch.cfg"
    (info,) = run_cli("info", "--model", cfg, "--names", "voc", "--json").records
    assert (info["parameters"], info["macs"], info["imgsz"]) == (572_317, 240_004_352, [224, 224])
    assert info["names"][-1] == "tvmonitor"


def test_layers_add_up_to_the_totals():
    (info,) = run_cli("info", "--model", VERSION_1, "--imgsz", "14x20", "--json").records
    assert (info["imgsz"], info["calibrated"]) == ([14, 20], True)
    for total in "parameters", "macs":
        assert sum(layer[total] for layer in info["layers"]) == info[total]


def test_a_cfg_without_weights_or_names(tmp_path):
    cfg = write_cfg(tmp_path, YOLO)
    assert run_cli("info", "--model", cfg, "--json").records[0]["names"] == ["0", "1"]
    rows = [" ".join(line.split()) for line in run_cli("info", "--model", cfg).stdout.splitlines()]
    assert "1 conv 1x1/1, linear 16x24x14 56 16,128 100.0%" in rows
    assert "Weights none: it can be trained, but not run" in rows


def test_an_onnx_file_shows_its_preprocessing_which_an_option_overrides(tmp_path):
    path = save_file(tmp_path, build_yolox())
    rows = [" ".join(line.split()) for line in run_cli("info", "--model", path).stdout.splitlines()]
    assert "Preprocess resize=letterbox-top-left fill=114 channel_order=bgr mean=0 std=0.00392157" in rows
    assert "family yolox" in rows
    (info,) = run_cli("info", "--model", path, "--preprocess", "mean=0.1, 0.2,0.3 fill=0", "--json").records
    assert (info["preprocessing"]["mean"], info["preprocessing"]["fill"]) == ([0.1, 0.2, 0.3], 0)
    assert info["preprocessing"]["channel_order"] == "bgr"


def test_names_and_notes_are_escaped(tmp_path):
    model = replace(load_model(VERSION_1), names=("[red]\x1b[2J",), notes={"Data": "two\nlines"})
    save_model(model, tmp_path / "model.safetensors")
    out = run_cli("info", "--model", tmp_path / "model.safetensors").stdout
    assert r"1: [red]\x1b[2J" in out
    assert r"two\nlines" in out
