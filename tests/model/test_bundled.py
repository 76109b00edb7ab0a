import pytest
from skimage import data

import fyolo
from fyolo.data import open_dataset
from fyolo.evaluation import evaluate
from fyolo.model import bundled
from fyolo.model.class_names import COCO


@pytest.mark.parametrize("name", [None, *bundled.SIZES])
def test_a_bundled_model_finds_the_obvious_in_int8(name):
    detector = fyolo.load(name)
    assert (detector.names, detector.model.imgsz) == (COCO, bundled.SIZES[name or "m3-fast"])
    assert "int8" in repr(detector)
    for photo, subject in ((data.astronaut(), "person"), (data.chelsea(), "cat")):
        assert detector(photo, pixel_format="rgb").class_name[0] == subject


@pytest.mark.parametrize(("name", "least"), [("m3-fast", 0.66), ("m3-accurate", 0.675)])
def test_a_bundled_model_keeps_its_score(shared, name, least):
    dataset = open_dataset(shared / "data/voc07")
    assert evaluate(fyolo.load(name), dataset.split("val"), dataset.names).map50_voc07 > least


def test_the_weights_add_under_8_mb():
    assert sum(file.stat().st_size for file in bundled.WEIGHTS.parent.glob("*.safetensors")) < 8e6
