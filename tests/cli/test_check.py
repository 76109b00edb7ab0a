import numpy as np
import pytest
from PIL import Image

from fyolo.imaging.draw import PALETTE
from tests.cli.runner import run_cli
from tests.data.factories import IMAGE, ROW, make_image, make_voc_files, make_yolo_files, write_files


@pytest.fixture
def run_check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda files, *arguments: run_cli("check", "--data", write_files(tmp_path / "set", files), *arguments)


def test_the_report_counts_each_image_once(run_check):
    files = make_voc_files() | {"JPEGImages/c.jpg": IMAGE, "ImageSets/Main/trainval.txt": "a\nb\nc\n"}
    [report] = run_check(files, "--json").records
    expected = {"images": 3, "boxes": 2, "backgrounds": 1, "names": ["cat", "dog"]}
    assert {key: report[key] for key in expected} == expected
    assert [problem.partition(".")[0] for problem in report["problems"]] == [
        "Classes with boxes in val and none in train: 'dog'"
    ]
    assert {name: split["images"] for name, split in report["splits"].items()} == {"train": 1, "val": 1, "trainval": 3}


@pytest.mark.parametrize(
    ("files", "images", "problem"),
    [
        (make_voc_files() | {"ImageSets/Main/train.txt": "a\nb\n"}, 2, "b.jpg: is in train and also in val, "),
        (
            make_yolo_files() | {"images/train/x.jpg": make_image(), "images/val/y.jpg": make_image() + b"copy"},
            4,
            "also in val (as ",
        ),
        (
            make_yolo_files() | {"images/val/cut.jpg": make_image()[:-300], "labels/val/cut.txt": ROW},
            2,
            "cut.jpg: cannot be decoded",
        ),
        (make_yolo_files(f"{ROW}0 0.5 0.5 0 0"), 2, "box 2 has no area"),
    ],
)
def test_problems_are_reported_without_failing(run_check, files, images, problem):
    result = run_check(files, "--json")
    [report] = result.records
    assert (result.exit_code, report["images"], len(report["problems"])) == (0, images, 1)
    assert problem in report["problems"][0] and problem in run_check(files).stdout


def test_an_unlabeled_split_passes_but_an_unlabeled_dataset_fails(run_check):
    assert run_check(make_yolo_files(row="")).exit_code == 0
    result = run_check(make_yolo_files(row="") | {"labels/train/a.txt": ""})
    assert result.exit_code == 1 and "no box" in result.stderr


def test_the_preview_draws_the_box_at_its_coordinates(run_check, tmp_path):
    Image.new("RGB", (2000, 1000)).save(tmp_path / "black.png")
    run_check(make_yolo_files() | {"images/val/b.jpg": (tmp_path / "black.png").read_bytes()})
    image_grid = np.asarray(Image.open("runs/check/labels-val.jpg"), int)
    rows, columns = np.nonzero(np.abs(image_grid - PALETTE[1]).max(-1) < 90)
    margin, scale = (image_grid.shape[1] - 480) / 2, 480 / 200
    assert [columns.min(), columns.max(), rows.max()] == pytest.approx(np.array([20, 120, 60]) * scale + margin, abs=2)


def test_previews_are_never_written_into_the_dataset(run_check, tmp_path):
    assert run_check(make_yolo_files(), "--out", "set/images/val").exit_code == 1
    assert [path.name for path in (tmp_path / "set/images/val").iterdir()] == ["b.jpg"]
