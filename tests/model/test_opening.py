import subprocess
import sys

import numpy as np
import pytest

from fyolo.errors import ModelError, OptionError
from fyolo.model.opening import open_model, parse_imgsz
from tests.model.darknet.factories import YOLO, write_cfg
from tests.model.test_file import VERSION_1


@pytest.mark.parametrize("imgsz", [224, np.int64(224), "224", " 224 X 224 ", "224,224", (224, 224), [224]])
def test_square_sizes(imgsz):
    assert parse_imgsz(imgsz) == (224, 224)


@pytest.mark.parametrize("imgsz", ["160x288", "160\u00d7288", (160, 288), np.array([160, 288])])
def test_height_comes_first(imgsz):
    assert parse_imgsz(imgsz) == (160, 288)


@pytest.mark.parametrize("imgsz", [0, -32, 22.4, True, "", "big", "8x", "8x8x3", (8, 0), 4097, "9" * 99])
def test_invalid_sizes_are_rejected(imgsz):
    with pytest.raises(OptionError, match="N or HxW"):
        parse_imgsz(imgsz)


def test_another_size_and_other_names_keep_the_tensors():
    saved = open_model(VERSION_1)
    model = open_model(saved, names=["robot"], imgsz="20x12")
    assert (model.names, model.shapes[0]) == (("robot",), (20, 12, 3))
    assert model.weights is saved.weights
    assert model.calibration is saved.calibration is not None


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        ("m3", {}, ModelError, "no bundled model. Those are m3-fast and m3-accurate"),
        ("yolo.weights", {}, ModelError, "Pass the .cfg"),
        ("absent.cfg", {}, ModelError, "absent.cfg: No such file"),
        (VERSION_1, {"weights": "yolo.weights"}, OptionError, "Omit --weights"),
        (VERSION_1, {"names": "voc"}, ModelError, "version-1.safetensors: .*1 classes, but 20 names.*--names"),
    ],
)
def test_invalid_arguments_are_rejected(model, options, error, message):
    with pytest.raises(error, match=message):
        open_model(model, **options)


def test_an_imgsz_that_is_invalid_for_the_graph_is_rejected(tmp_path):
    cfg = write_cfg(tmp_path, f"[conv] [max] stride=2 [upsample] [route] layers=0,2 {YOLO}")
    with pytest.raises(ModelError, match=r"model\.cfg: .*multiple of 32.*--imgsz"):
        open_model(cfg, imgsz=15)


def test_a_cfg_opens_without_pydantic(tmp_path):
    script = "import sys, fyolo.model.opening as o; o.open_model(sys.argv[1]); print('pydantic' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script, write_cfg(tmp_path, YOLO)], text=True) == "False\n"
