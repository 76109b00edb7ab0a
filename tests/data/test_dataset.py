"""Behavior that every dataset format shares."""

import io
import json
from pathlib import PurePath

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fyolo import FyoloError
from fyolo.data import open_dataset
from fyolo.data.sample import MAX_BOXES_PER_IMAGE, MAX_LABEL_BYTES
from fyolo.errors import DataError
from fyolo.imaging.draw import draw_boxes
from fyolo.imaging.image_io import encode_image, read_image
from tests.data.factories import (
    DOG,
    IMAGE,
    ROW,
    list_objects,
    list_problem_kinds,
    make_coco_files,
    make_darknet_files,
    make_image,
    make_voc_files,
    make_yolo_files,
    write_files,
)

FORMATS = [make_yolo_files, make_darknet_files, make_voc_files, make_coco_files]
TEXT_VARIANTS = {
    "clean": lambda text: text,
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "tabs": lambda text: text.replace(" ", "\t"),
    "trailing spaces": lambda text: text.replace("\n", " \t\n"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n\n \n"),
    "no last newline": str.rstrip,
}


def get_text_files(files):
    return {
        name: json.dumps(content, indent=1) if isinstance(content, dict) else content
        for name, content in files.items()
        if content is not IMAGE
    }


def get_val_image_name(files):
    return next(name for name in files if name.endswith("b.jpg"))


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
@pytest.mark.parametrize("make_files", FORMATS)
def test_whitespace_and_line_endings_are_ignored(create_dataset, make_files, variant):
    dataset = create_dataset(
        make_files() | {name: TEXT_VARIANTS[variant](text) for name, text in get_text_files(make_files()).items()}
    )
    assert (dataset.names, dataset.split_names) == (("cat", "dog"), ("train", "val"))
    assert (list_objects(dataset), list_problem_kinds(dataset)) == ([("dog", DOG)], [])


@pytest.mark.parametrize("make_files", FORMATS)
def test_wrapper_directory_and_metadata_files_are_skipped(create_dataset, make_files):
    ignored_files = {name.replace("/b.", "/._b."): b"\0\5\x16\7\xff" for name in make_files() if "/b." in name}
    files = {f"my set é/{name}": content for name, content in (make_files() | ignored_files).items()}
    dataset = create_dataset(files | {".DS_Store": b"\0", "__MACOSX/._x.json": b"\xff"})
    assert (list_objects(dataset), list_problem_kinds(dataset)) == ([("dog", DOG)], [])


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("make_files", FORMATS)
def test_boxes_refer_to_the_exif_transposed_image(create_dataset, make_files, orientation):
    stored = make_image(size=(100, 200) if orientation > 4 else (200, 100), orientation=orientation)
    dataset = create_dataset(make_files() | {get_val_image_name(make_files()): stored})
    assert (dataset.split()[0].size_hw, list_objects(dataset), list_problem_kinds(dataset)) == (
        (100, 200),
        [("dog", DOG)],
        [],
    )


@pytest.mark.parametrize("make_files", FORMATS)
@given(data=st.data())
def test_corrupt_text_is_parsed_or_rejected_without_crashing(tmp_path_factory, make_files, data):
    name, text = data.draw(st.sampled_from(list(get_text_files(make_files()).items())))
    start = data.draw(st.integers(0, len(text)))
    insert = data.draw(st.text('\0\n ,;:-[]{}<>"&*./=9e²', max_size=3))
    corrupt_text = text[:start] + insert + text[start + data.draw(st.integers(0, 9)) :]
    root = write_files(tmp_path_factory.mktemp("set"), make_files() | {name: corrupt_text})
    try:
        dataset = open_dataset(root)
        samples = [sample for split in dataset.split_names for sample in dataset.split(split)]
    except FyoloError as error:
        assert str(root) in str(error)
    else:
        assert all(((sample.xyxy >= 0) & (sample.xyxy <= 200)).all() and (sample.area > 0).all() for sample in samples)


def test_a_split_is_read_lazily_and_cached(create_dataset):
    dataset = create_dataset(make_yolo_files(row="broken"))
    assert dataset.split("train") is dataset.split("train")
    with pytest.raises(DataError, match=r"b\.txt, line 1"):
        dataset.split("val")


def test_split_selection(create_dataset):
    dataset = create_dataset(make_yolo_files())
    assert dataset.split() is dataset.split("val") is dataset.split("Valid")
    with pytest.raises(DataError, match=r"no split 'test'\. Choose one of train, val"):
        dataset.split("test")


def test_an_unreadable_image_is_named_and_the_rest_are_kept(create_dataset):
    dataset = create_dataset(make_yolo_files() | {"images/val/empty.jpg": b"", "labels/val/empty.txt": ROW})
    [problem] = dataset.read_split().problems
    assert problem.loses_image and "empty.jpg" in problem.message
    assert list_objects(dataset) == [("dog", DOG)]


@pytest.mark.parametrize(
    ("files", "path", "message"),
    [
        ({"a.jpg": IMAGE}, ".", "not a labeled dataset.*1 image and no labels.*labeling tool"),
        ({"classes.txt": "cat", "labels/a.txt": ROW}, ".", "1 label file.*no images"),
        ({"dog/a.jpg": IMAGE, "dog/Label/a.txt": "dog 20 10 120 60"}, ".", r"Label/a\.txt, line 1"),
        ({"a.jpg": IMAGE}, "a.jpg", "not a labeled dataset"),
        ({"a.jpg": IMAGE}, "absent", "no such file or directory"),
        ({"a.jpg": IMAGE, "a.txt": ""}, ".", "no image has a box"),
        (make_voc_files() | {"ImageSets/Main/val.txt": ""}, ".", "'val' has 0 readable images"),
        (make_coco_files() | {"annotations/instances_val2017.json": ""}, ".", "Invalid JSON"),
        (make_yolo_files(row=""), ".", "1 readable images and no box"),
        (make_yolo_files(row=ROW * (MAX_BOXES_PER_IMAGE + 1)), ".", "limit of 10,000 boxes"),
        (make_yolo_files(row=b"\n" * (MAX_LABEL_BYTES + 1)), ".", "larger than the limit"),
        (make_yolo_files(row=ROW.encode("utf-16")), ".", "Save it as UTF-8"),
        (make_yolo_files(yaml="val: images/val\nnc: 1000000000"), ".", "limit of 10,000 classes"),
        (make_yolo_files() | {"other.yaml": "names: [a]", "data.yml": "names: [b]"}, ".", "each describe a dataset"),
        (
            {f"{directory}/{name}": content for name, content in make_yolo_files().items() for directory in "xy"},
            ".",
            "x/data.yaml",
        ),
    ],
)
def test_invalid_datasets_are_rejected(create_dataset, files, path, message):
    with pytest.raises(DataError, match=message):
        create_dataset(files, path).split()


def test_a_directory_with_too_many_files_is_rejected(create_dataset, monkeypatch):
    monkeypatch.setattr("fyolo.data.paths.MAX_FILES", 5)
    with pytest.raises(DataError, match="limit of 5 files"):
        create_dataset(make_voc_files())


@pytest.mark.parametrize(
    ("directory", "classes", "images", "boxes"),
    [
        ("voc07", 20, {"val": 502, "test": 1561}, None),
        ("coco-val", 80, {"val": 206}, 1786),
        ("spl", 4, {"train": 377, "val": 114}, 1486),
        ("bccd", 3, {"train": 205, "val": 87, "test": 72}, 4888 - 2),
        ("aquarium-sample", 7, {"train": 6, "val": 3, "test": 1}, 80),
        ("chess-sample", 13, {"train": 3, "val": 2}, 58),
    ],
)
def test_published_datasets(shared, directory, classes, images, boxes):
    dataset = open_dataset(shared / "data" / directory)
    assert len(dataset.names) == classes
    assert {name: len(dataset.split(name)) for name in images} == images
    assert boxes in (None, sum(len(list_objects(dataset, name)) for name in images))


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif", ".bmp"])
def test_images_with_drawn_boxes_are_rejected(create_dataset, suffix):
    image = draw_boxes(read_image(make_image()), [DOG], [1])
    dataset = create_dataset({f"a{suffix}": encode_image(image, PurePath(f"a{suffix}")), "labels/a.txt": ROW})
    with pytest.raises(DataError, match=r"boxes drawn on it.*the original images"):
        dataset.split()


@pytest.mark.parametrize(
    ("format", "problems"), [("GIF", ["several frames"]), ("TIFF", ["several frames"]), ("MPO", [])]
)
def test_skipped_frames_are_reported(create_dataset, format, problems):
    first, second = (Image.new("RGB", (200, 100), color) for color in ("red", "blue"))
    first.save(content := io.BytesIO(), format, save_all=True, append_images=[second])
    dataset = create_dataset({f"a.{format}": content.getvalue(), "a.txt": ROW})
    assert (list_objects(dataset), list_problem_kinds(dataset)) == ([("1", DOG)], problems)
