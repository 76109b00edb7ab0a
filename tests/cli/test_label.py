import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import skimage.data
import supervision
from PIL import ExifTags, Image

import fyolo
from fyolo.data import open_dataset
from tests.cli.runner import run_cli

ANNOTATION_FILE = Path("labeled/annotations/instances_default.json")


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos/día 2").mkdir(parents=True)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(skimage.data.chelsea()).transpose(Image.Transpose.ROTATE_90).save("photos/a.jpg", exif=exif)
    Image.fromarray(skimage.data.astronaut()).save("photos/a.png", compress_level=0)
    Image.new("RGB", (64, 48)).save("photos/día 2/empty.jpg")


def test_the_dataset_has_the_boxes_and_names_of_the_model_and_unchanged_images():
    assert run_cli("label", "photos", "--out", "labeled").exit_code == 0
    detector, dataset = fyolo.load(), open_dataset("labeled")
    assert dataset.names == detector.names
    originals = "photos/a.jpg", "photos/a.png", "photos/día 2/empty.jpg"
    for sample, original in zip(dataset.split(None), originals, strict=True):
        expected = detector(original)
        assert sample.path.read_bytes() == Path(original).read_bytes() and sample.size_hw == expected.size_hw
        assert sample.class_id.tolist() == expected.class_id.tolist() and bool(expected) != ("empty" in original)
        np.testing.assert_allclose(sample.xyxy, expected.xyxy, atol=0.02)


def test_another_coco_reader_opens_it_with_the_selected_classes():
    run_cli("label", "photos", "--out", "labeled", "--classes", "cat,dog")
    dataset = supervision.DetectionDataset.from_coco("labeled/images/default", str(ANNOTATION_FILE))
    assert dataset.classes == ["cat", "dog"]
    class_ids = {Path(path).name: boxes.class_id.tolist() for path, boxes in dataset.annotations.items()}
    assert class_ids == {"a.jpg": [0], "a~2.png": [], "empty.jpg": []}
    assert json.loads(ANNOTATION_FILE.read_text())["info"]["description"].startswith("Model-labeled by m3-fast")


def test_an_unreadable_image_is_reported_and_left_out():
    Path("photos/corrupt.jpg").write_bytes(Path("photos/a.jpg").read_bytes()[:3000])
    result = run_cli("label", "photos", "--out", "labeled")
    assert result.exit_code == 1 and "corrupt.jpg" in result.stderr
    assert len(open_dataset("labeled").split(None)) == len(list(Path("labeled/images").rglob("*.*"))) == 3


@pytest.mark.parametrize("out", ["photos", "labeled"])
def test_existing_files_are_never_overwritten(out):
    shutil.copytree("photos", "labeled/images")
    before = sorted(Path().rglob("*"))
    result = run_cli("label", "photos", "--out", out)
    assert result.exit_code == 1 and "is not empty" in result.stderr and sorted(Path().rglob("*")) == before


def test_a_failed_run_leaves_no_file():
    assert run_cli("label", "photos", "--out", "labeled", "--conf", "2").exit_code == 1
    assert not list(Path("labeled").iterdir())
