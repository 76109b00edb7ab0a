"""Every label file, annotation and listed image is either used on exactly the image that it names, or reported."""

import random
from itertools import product
from pathlib import PurePosixPath

import pytest

from fyolo.errors import DataError, OutputError
from tests.data.factories import (
    DOG,
    IMAGE,
    ROW,
    list_objects,
    list_problem_kinds,
    make_coco_files,
    make_coco_json,
    make_darknet_files,
    make_voc_files,
    make_voc_xml,
    make_yolo_files,
)
from tests.data.generators import GENERATORS, NAMES, Item, encode_png

DIRECTORIES = ("", "day", "night", "day/left", "night/left", "left")
STEMS = ("0", "1", "1.2", "café 1")


def generate_items(rng):
    """Return items whose stems repeat across directories. Each has its own box, which identifies it."""
    paths = rng.sample([PurePosixPath(parent, f"{stem}.png") for parent, stem in product(DIRECTORIES, STEMS)], 16)
    return [
        Item(("train", "val")[index % 2], path, [(rng.randrange(2), (index, 2, index + 20, 30))])
        for index, path in enumerate(paths)
    ]


@pytest.mark.parametrize(("seed", "missing_count"), [(0, 0), (1, 0), *((seed, 3) for seed in range(2, 12))])
@pytest.mark.parametrize("format", GENERATORS)
def test_labels_are_used_on_their_own_image_or_reported(create_dataset, tmp_path, format, seed, missing_count):
    items = generate_items(random.Random(seed))
    missing, present = items[:missing_count], items[missing_count:]
    dataset = create_dataset(GENERATORS[format](items) | {f"images/{item.path}": encode_png() for item in present})
    actual = [
        (split, sample.path, [dataset.names[id] for id in sample.class_id], sample.xyxy.tolist())
        for split in dataset.split_names
        for sample in dataset.split(split)
    ]
    expected = [
        (split, tmp_path / "set/images" / path, [NAMES[id]], [list(xyxy)]) for split, path, [(id, xyxy)] in present
    ]
    assert sorted(actual) == sorted(expected)
    problems = [problem for problem in dataset.list_problems("train", "val") if problem.kind != "unseen class"]
    assert bool(problems) == bool(missing)
    assert sum(problem.loses_image for problem in problems) == missing_count
    for item in missing:
        assert any(str(item.path.with_suffix("")) in problem.message for problem in problems)


@pytest.mark.parametrize("format", GENERATORS)
def test_repeated_entries_are_used_once_and_reported(create_dataset, format):
    items = generate_items(random.Random(0))
    items[0] = items[0]._replace(objects=items[0].objects * 2)
    images = {f"images/{item.path}": encode_png() for item in items}
    dataset = create_dataset(GENERATORS[format]([*items, items[2]]) | images)
    assert [len(sample.xyxy) for sample in dataset.split("train")] == [1] * 8
    assert list_problem_kinds(dataset, "train") == ["duplicate"] * 2


@pytest.mark.parametrize("format", GENERATORS)
def test_an_image_in_two_splits_is_a_warning(create_dataset, format):
    items = generate_items(random.Random(0))
    images = {f"images/{item.path}": encode_png() for item in items}
    dataset = create_dataset(GENERATORS[format]([*items, items[0]._replace(split="val")]) | images)
    [warning] = dataset.list_warnings("train", "val")
    assert "is in train and also in val" in warning and not dataset.list_warnings("val")


@pytest.mark.parametrize("file", ["images/day/lost.txt", "labels/lost/0.txt", "images/lost.xml"])
@pytest.mark.parametrize("format", GENERATORS)
def test_a_label_file_that_nothing_claims_is_reported(create_dataset, format, file):
    items = generate_items(random.Random(0))
    files = GENERATORS[format](items) | {f"images/{item.path}": encode_png() for item in items}
    extra = {file: ROW if file.endswith("txt") else make_voc_xml(), "images/README.txt": "16 images, 2 classes"}
    [warning] = create_dataset(files | extra).list_warnings("train", "val")
    assert "lost" in warning


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.jpg": IMAGE, "a.xml": make_voc_xml(), "b.jpg": IMAGE, "b.txt": ROW}, r"b\.txt: in another format"),
        (make_yolo_files() | {"images/val/c.jpg": IMAGE, "images/val/c.xml": make_voc_xml()}, r"c\.xml: in another"),
        (make_yolo_files() | {"images/val/c.jpg": IMAGE, "labels/valid/c.txt": ROW}, r"c\.txt: in another"),
    ],
)
def test_a_labeled_image_is_never_used_as_a_background(create_dataset, files, message):
    with pytest.raises(DataError, match=message):
        create_dataset(files).split()


def test_images_with_one_stem_are_skipped_unless_the_label_file_names_one(create_dataset):
    twins = {"images/val/c.jpg": IMAGE, "images/val/c.png": IMAGE, "labels/val/c.txt": ROW}
    dataset = create_dataset(make_yolo_files() | twins)
    assert ([sample.path.name for sample in dataset.split()], list_problem_kinds(dataset)) == (["b.jpg"], ["ambiguous"])
    files = {"voc/c.jpg": IMAGE, "voc/c.png": IMAGE, "voc/c.xml": make_voc_xml().replace("wrong.jpg", "c.png")}
    assert [sample.path.name for sample in create_dataset(files, "voc").split()] == ["c.png"]


def test_one_label_file_for_images_in_two_splits_is_rejected(create_dataset):
    dataset = create_dataset(make_darknet_files("obj/a.png") | {"obj/a.png": IMAGE})
    with pytest.raises(DataError, match=r"a\.txt: matches both"):
        dataset.list_warnings("train", "val")


def test_paths_that_resolve_to_one_image_are_skipped(create_dataset):
    document = make_coco_json("day/b.jpg")
    document["images"].append({"id": 43, "file_name": "night/b.jpg"})
    dataset = create_dataset(make_coco_files(document))
    assert (dataset.read_split().samples, list_problem_kinds(dataset)) == ([], ["ambiguous"])


def test_a_missing_image_is_not_replaced_from_another_directory(create_dataset):
    document = make_coco_json()
    document["images"].append({"id": 43, "file_name": "c.jpg"})
    dataset = create_dataset(make_coco_files(document) | {"c.jpg": IMAGE})
    assert (list_objects(dataset), list_problem_kinds(dataset)) == ([("dog", DOG)], ["missing"])


def test_label_files_of_unlisted_images_are_reported(create_dataset):
    dataset = create_dataset(make_voc_files() | {"JPEGImages/c.jpg": IMAGE, "Annotations/c.xml": make_voc_xml()})
    assert "no split lists their images: c.xml" in dataset.list_warnings("train", "val")[-1]


def test_warnings_have_one_line_for_each_kind(create_dataset):
    dataset = create_dataset(make_yolo_files(ROW + "0 0.5 0.5 0 0\n" * 3 + "1 1 1 0.5 0.5"))
    empty, clipped = dataset.list_warnings(None)
    assert empty.endswith("`fyolo check` lists 2 more.") and clipped.endswith("is clipped.")


def test_a_split_of_only_crowds_is_rejected(create_dataset):
    dataset = create_dataset(make_coco_files(make_coco_json(iscrowd=1)))
    assert list_problem_kinds(dataset) == ["no targets"]
    with pytest.raises(DataError, match="all 1 boxes of split 'val' are iscrowd"):
        dataset.split()


@pytest.mark.parametrize(
    ("make_files", "directory"), [(make_yolo_files, "images/train/plots"), (make_voc_files, "JPEGImages")]
)
def test_an_output_directory_inside_a_split_is_rejected(create_dataset, tmp_path, make_files, directory):
    dataset = create_dataset(make_files())
    dataset.check_output_directory(tmp_path / "set/runs")
    with pytest.raises(OutputError, match="Pass a different --out"):
        dataset.check_output_directory(tmp_path / "set" / directory)


@pytest.mark.parametrize("settings", [{}, {"Pictures/pets/data.yaml": "train: .\nnc: 2"}])
def test_files_outside_the_dataset_are_not_audited(create_dataset, settings):
    files = {"Pictures/pets/a.jpg": IMAGE, "Pictures/pets/a.txt": ROW, "Pictures/cars/b.txt": ROW, "labels/c.txt": ROW}
    assert create_dataset(files | settings, "Pictures/pets").list_warnings(None) == []
