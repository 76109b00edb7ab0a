import json
import tracemalloc
from unittest.mock import Mock

import pytest

from fyolo.errors import DataError
from tests.data.factories import DOG, IMAGE, list_objects, list_problem_kinds, make_coco_files, make_coco_json


@pytest.mark.parametrize(
    ("file", "image", "file_name"),
    [
        ("annotations/instances_val2017.json", "val2017/b.jpg", "b.jpg"),
        ("annotations/instances_val2017.json", "images/val2017/b.jpg", "b.jpg"),
        ("annotations/instances_default.json", "images/b.jpg", "b.jpg"),
        ("annotations/val.json", "images/valid/b.jpg", "b.jpg"),
        ("valid/_annotations.coco.json", "valid/b.jpg", "b.jpg"),
        ("valid/_annotations.coco.json", "valid/b.jpg", "valid/b.jpg"),
        ("labels.JSON", "data/b.jpg", "b.jpg"),
        ("result.json", "images/b.jpg", "C:\\studio\\images\\b.jpg"),
    ],
)
@pytest.mark.parametrize("by_file", [False, True])
def test_layouts(create_dataset, file, image, file_name, by_file):
    others = {"train2017/b.jpg": IMAGE, "notes.json": {"categories": []}}
    dataset = create_dataset({file: make_coco_json(file_name), image: IMAGE} | others, file if by_file else ".")
    [sample] = dataset.split()
    assert sample.path.match(image) and sample.image_id == 42
    assert (list_objects(dataset), list_problem_kinds(dataset)) == ([("dog", DOG)], [])


def test_classes_are_merged_by_name_and_each_split_keeps_its_ids(create_dataset):
    dataset = create_dataset(make_coco_files(make_coco_json(ids=[("fox", 90), ("dog", 7)])))
    assert dataset.names == ("cat", "dog", "fox")
    assert list_objects(dataset, "val") == list_objects(dataset, "train") == [("dog", DOG)]
    assert (dataset.read_split("train").category_ids, dataset.read_split("val").category_ids) == (
        [1, 2, None],
        [None, 7, 90],
    )


@pytest.mark.parametrize(
    ("parent", "used", "names"), [("pets", 1, ["dog"]), ("dog", 1, ["dog"]), ("pets", 0, ["pets", "dog"])]
)
def test_roboflow_placeholder_category_is_dropped_unless_used(create_dataset, parent, used, names):
    categories = [{"id": 0, "name": parent, "supercategory": "none"}, {"id": 1, "name": "dog", "supercategory": parent}]
    dataset = create_dataset({"a.json": make_coco_json(category_id=used) | {"categories": categories}, "b.jpg": IMAGE})
    assert (list(dataset.names), dataset.read_split().category_ids[-1]) == (names, 1)


def test_crowds_areas_and_numbers_as_text(create_dataset):
    [sample] = (
        create_dataset(make_coco_files(make_coco_json(iscrowd=1, area=12.5, image_id="42", bbox=["20", "10", 100, 50])))
        .read_split()
        .samples
    )
    assert (sample.crowd.tolist(), sample.area.tolist(), sample.xyxy.tolist()) == ([True], [12.5], [DOG])


def test_val_does_not_parse_train_or_captions(create_dataset):
    broken = {
        "annotations/instances_train2017.json": make_coco_json(bbox=None),
        "annotations/captions.json": make_coco_json(),
    }
    dataset = create_dataset(make_coco_files() | broken)
    assert (dataset.split_names, list_objects(dataset)) == (("train", "val"), [("dog", DOG)])


def test_two_years_keep_their_names(create_dataset):
    assert create_dataset(make_coco_files() | {"annotations/instances_val2014.json": make_coco_json()}).split_names == (
        "train2017", "val2014", "val2017",
    )  # fmt: skip


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps(make_coco_json(), indent=1).replace("42,", "42", 1), "Invalid JSON.* line 5"),
        (json.dumps(make_coco_json())[:90], "Invalid JSON"),
        (make_coco_json(bbox=[1, 2, 3]), r"annotations\[0\]\.bbox"),
        (make_coco_json(bbox=[0.1, 0.1, 0.5, 0.5]), "fractions"),
        (make_coco_json(category_id=9), "no category has the id 9"),
        (make_coco_json(ids=[("cat", 1), ("dog", 1)]), "same id"),
    ],
    ids=["missing comma", "truncated", "three numbers", "fractions", "unknown category", "duplicate id"],
)
def test_invalid_json_is_rejected(create_dataset, content, message):
    with pytest.raises(DataError, match=rf"instances_val2017\.json.*{message}"):
        create_dataset(make_coco_files(content)).split("val")


@pytest.mark.parametrize(
    ("annotation", "boxes", "problems"),
    [
        ({"bbox": [20, 30, 40, 10], "attributes": {"rotation": 90.0}}, [[35, 15, 45, 55]], []),
        ({"attributes": {"rotation": 0.0, "occluded": False}}, [DOG], []),
        ({"bbox": [], "segmentation": [[20, 10, 30, 10, 30, 20], [100, 50, 120, 50, 120, 60]]}, [DOG], []),
        ({"bbox": [], "segmentation": [], "area": 0}, [], ["empty box"]),
    ],
)
def test_rotated_boxes_and_polygons(create_dataset, annotation, boxes, problems):
    dataset = create_dataset(make_coco_files(make_coco_json(**annotation)))
    assert (dataset.read_split().samples[0].xyxy.tolist(), list_problem_kinds(dataset)) == (boxes, problems)


def test_class_names_are_normalized_across_splits(create_dataset):
    files = make_coco_files(make_coco_json(ids=[("cafe\u0301\xa0cup", 1), ("dog", 2)]))
    files["annotations/instances_train2017.json"] = make_coco_json("a.jpg", [("caf\xe9 cup", 1), ("dog", 2)])
    assert create_dataset(files).names == ("caf\xe9 cup", "dog")


def test_polygons_are_not_kept_in_memory(create_dataset):
    document = make_coco_json(segmentation=[[123.45] * 400])
    document["annotations"] *= 500
    text = json.dumps(document)
    dataset = create_dataset(make_coco_files(text))
    dataset.split("train")  # imports the image decoder
    tracemalloc.start()
    dataset.split("val")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 3.5 * len(text)  # `json.loads` alone needs 5 times


def test_running_out_of_memory_is_a_data_error(create_dataset, monkeypatch):
    dataset = create_dataset(make_coco_files())
    monkeypatch.setattr("fyolo.data.formats.coco_json._pack_if_annotation", Mock(side_effect=MemoryError))
    with pytest.raises(DataError, match="does not fit in the available memory"):
        dataset.split()
