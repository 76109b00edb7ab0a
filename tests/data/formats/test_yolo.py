"""The three formats that use YOLO label files."""

import numpy as np
import pytest

from fyolo.errors import DataError
from tests.data.factories import (
    DOG,
    IMAGE,
    ROW,
    list_objects,
    list_problem_kinds,
    make_darknet_files,
    make_yolo_files,
    write_files,
)

ROBOFLOW = {f"{split}/{file}": content for split in ("train", "valid") for file, content in
            {f"images/{split}.jpg": IMAGE, f"labels/{split}.txt": ROW}.items()}  # fmt: skip


@pytest.mark.parametrize(
    ("row", "boxes", "problems"),
    [
        ("1 0,35 0,35 0,5 0,5", [DOG], []),
        ("1;0,35;0,35;0,5;0,5;", [DOG], []),
        ("1, 0,35, 0,35, 0,5, 0,5", [DOG], []),
        ("1,0.35,0.35,0.5,0.5", [DOG], []),
        ("1, 0.35 , 0.35 ,0.5, 0.5,", [DOG], []),
        ("# by hand\n1.0 3.5e-1 .35 +0.5 0.5 # a dog", [DOG], []),
        (f"{ROW}1 0.1 0.1 0.6 0.2 0.3 0.5\n1 0.5 0.5 1 1", [DOG, [20, 10, 120, 50], [0, 0, 200, 100]], []),
        (ROW * 2, [DOG], ["duplicate"]),
        ("1 0.35 0.35 0.5 0.5 0.3 0.3 2 0 0 0", [DOG], []),
        ("1 0.35 0.35 0.5 0.5 0.3 0.3 1", [DOG], []),
        ("1 0.5 0.5 0.2 0.4 0.45 0.4 0.55 0.4 0.5 0.6", [[80, 30, 120, 70]], ["keypoints"]),
        ("1 0.4 0.4 0.6 0.4 0.6 0.6 0.4 0.6", [[80, 40, 120, 60]], ["polygon"]),
        ("1 0.1,0.1 0.6,0.2 0.3,0.6", [DOG], []),
        ("1 0.5 0.5 1.001 1", [[0, 0, 200, 100]], []),
        ("1 1.02 0.5 0.2 0.2", [[184, 40, 200, 60]], ["clipped"]),
        (f"{ROW}1 0.5 0.5 0 0.2\n1 0.5 0.5 -0.1 0.2\n1 1.5 0.5 0.1 0.1", [DOG], ["empty box"] * 3),
    ],
)
def test_row_variants_are_parsed(create_dataset, row, boxes, problems):
    dataset = create_dataset(make_yolo_files(row))
    assert (list_objects(dataset), list_problem_kinds(dataset)) == ([("dog", box) for box in boxes], problems)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1 70 35 100 50", "100 looks like pixels"),
        ("2 0.5 0.5 0.1 0.1", r"class 2 is not in \[0, 1\]"),
        ("-1 0.5 0.5 0.1 0.1", "class -1"),
        ("0.5 0.5 0.1 0.1 1", "class 0.5"),
        ("1,0,1,0,1,0,1,0,1", "commas are both field and decimal separators"),
        ("dog 0.5 0.5 0.1 0.1", "not a row of numbers"),
        ("1 0.5 0.5 0.1", "4 numbers are neither"),
        ("1 0.5 0.5 0.1 0.1 0.9", "6 numbers are neither"),
        ("1 nan 0.5 0.1 0.1", "not finite"),
    ],
)
def test_invalid_rows_are_rejected(create_dataset, row, message):
    with pytest.raises(DataError, match=rf"b\.txt, line 3: .*{message}"):
        create_dataset(make_yolo_files(f"{ROW}\n{row}")).split()


def test_backgrounds_are_kept_and_stray_labels_reported(create_dataset):
    extra = {"images/val/c.JPG": IMAGE, "labels/val/c.txt": "\n", "images/val/d.jpg": IMAGE, "labels/val/e.txt": ROW}
    dataset = create_dataset(make_yolo_files() | extra | {"labels/val/classes.txt": "cat\ndog"})
    assert ([len(sample.xyxy) for sample in dataset.split()], list_problem_kinds(dataset)) == ([1, 0, 0], ["no image"])


@pytest.mark.parametrize(
    "paths",
    [
        "val: valid/images",
        "val: val/images",
        "valid: ./valid",
        "val: ../valid/images",
        "val: /Users/someone/export/valid/images/",
        r"val: C:\Users\someone\valid\images",
        "val: [valid/images]",
        "val: list.txt",
        "val: valid/images\ntest:",
        "path: ../datasets/elsewhere\nval: valid/images",
        "path: valid\nval: images",
    ],
)
def test_paths_resolve_against_the_yaml_directory(create_dataset, tmp_path, monkeypatch, paths):
    monkeypatch.chdir(write_files(tmp_path, {"valid/images/another-set.jpg": IMAGE}))
    files = ROBOFLOW | {"pets.yml": f"{paths}\nnames: [cat, dog]", "list.txt": "./valid/images/valid.jpg"}
    dataset = create_dataset(files | {"hyp.yaml": "lr0: 0.01"})
    assert [sample.path.name for sample in dataset.split()] == ["valid.jpg"]
    assert (list_objects(dataset), list_problem_kinds(dataset)) == ([("dog", DOG)], [])


def test_a_yaml_may_be_outside_its_dataset(create_dataset):
    files = make_yolo_files() | {"configs/pets.yaml": "val: ../images/val\nnames: [cat, dog]"}
    assert list_objects(create_dataset(files, "configs/pets.yaml")) == [("dog", DOG)]


@pytest.mark.parametrize("val_path", ["../valid/images", "photos/held-out"])
def test_a_missing_split_is_never_replaced_by_other_images(create_dataset, val_path):
    with pytest.raises(DataError, match=f"does not exist.*Tried: .*set/{val_path.removeprefix('../')}"):
        create_dataset(make_yolo_files(yaml=f"val: {val_path}\nnames: [cat, dog]")).split()


def test_a_missing_test_split_is_only_reported(create_dataset):
    dataset = create_dataset(make_yolo_files(yaml="val: images/val\ntest: ../test/images\nnames: [cat, dog]"))
    assert (dataset.split_names, list_problem_kinds(dataset)) == (("val",), ["missing"])


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("names:\n  1: dog\n  0: cat", ("cat", "dog")),
        ("names:\n\t- cat\n\t- hot dog", ("cat", "hot dog")),
        ("names: {'0': cat, '1': dog}\nnc: 2", ("cat", "dog")),
        ("names: [no, 010]", ("no", "010")),
        ("names:\xa0[cat,\xa0dog]", ("cat", "dog")),
        ("nc: 2", ("0", "1")),
        ("names: [a, b]\ndownload: !!python/object/apply:sys.exit [1]", ("a", "b")),
    ],
)
def test_class_names_are_parsed(create_dataset, text, names):
    assert create_dataset(make_yolo_files(yaml=f"val: images/val\n{text}")).names == names


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("val: images/val\nnames: {1: cat, 2: dog}", "must be the integers 0 to 1"),
        ("val: images/val\nnames: [cat, dog]\nnc: 3", "nc is 3, but there are 2 names"),
        ("val: images/val\nnames: cat, dog", "names must list the classes"),
        ("val: images/val\nnames: {0: '', 1: dog}", "class 0 has no name"),
        ("val: images/val\nvalid: images/train\nnames: [cat, dog]", "another key also defines"),
        ("path: ../gone\nval: photos/val\nnames: [cat, dog]", "path: 'photos/val' does not exist in '../gone'.*Tried"),
        ("val: images/val\nnames: a: b", "line 2: not valid YAML"),
        ("val: {a: b}\nnames: [cat]", "must be a path"),
        ("names: [cat, dog]", "defines no split"),
        ("", "must be a mapping"),
    ],
)
def test_invalid_yaml_is_rejected(create_dataset, text, message):
    with pytest.raises(DataError, match=rf"data\.yaml.*{message}"):
        create_dataset(make_yolo_files(yaml=text))


@pytest.mark.parametrize("list_entry", ["obj/b.jpg", "/content/darknet/data/obj/b.jpg", r'"D:\darknet\data\obj\b.jpg"'])
def test_darknet_lists_from_another_machine(create_dataset, list_entry):
    dataset = create_dataset(make_darknet_files(f"{list_entry}\nobj/gone.jpg"), "obj.data")
    assert list_objects(dataset) == [("dog", DOG)]
    [problem] = dataset.read_split().problems
    assert "test.txt, line 2" in problem.message and "Tried" in problem.message


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("names = obj.names\nclasses = 3", "line 2: classes is 3, but there are 2 names"),
        ('names = "obj.names"\nclasses = "3"', "line 2: classes is 3, but there are 2 names"),
        ("names = gone.names", "line 1: 'gone.names' does not exist"),
        ("# a comment\nnames obj.names", "line 2: not of the form"),
        ("train = train.txt", "has no 'names' key"),
        ("names = obj.names", "defines no split"),
    ],
)
def test_invalid_obj_data_is_rejected(create_dataset, text, message):
    with pytest.raises(DataError, match=message):
        create_dataset(make_darknet_files() | {"obj.data": text})


@pytest.mark.parametrize(
    ("directory", "extra", "names"),
    [
        ("SPLObjDetectDatasetV2", {}, ("ball", "robot", "goal_post", "penalty_spot")),
        ("mine", {}, ("0", "1")),
        ("mine", {"mine/classes.txt": "cat\ndog\nfox"}, ("cat", "dog", "fox")),
    ],
)
def test_directories_without_a_yaml(create_dataset, directory, extra, names):
    pair = {"images/a.png": IMAGE, "labels/a.txt": ROW}
    files = {f"{directory}/{split}/{name}": content for split in ("trainval", "test") for name, content in pair.items()}
    dataset = create_dataset(files | extra)
    assert (dataset.names, dataset.split_names) == (names, ("train", "test"))
    assert list_objects(dataset, "test") == list_objects(dataset, "train") == [(names[1], DOG)]
    assert dataset.split("trainval") is dataset.split("train")
    with pytest.raises(DataError, match="no split 'val'"):  # `test` is evaluated only on request
        dataset.split()


def make_pairs(*stems, row=ROW):
    return {f"{stem}{suffix}": content for stem in stems for suffix, content in ((".jpg", IMAGE), (".txt", row))}


@pytest.mark.parametrize(
    "lists",
    [
        {"train.txt": "data/obj/a.jpg\ndata/obj/b.jpg", "test.txt": "data/obj/c.jpg"},
        {"test.txt": "C:\\darknet\\obj\\c.jpg"},
        {"splits/train_list.txt": "a.jpg\nb.jpg", "splits/test.txt": "c", "training notes.txt": "Use 2 GPUs."},
    ],
)
def test_lists_define_the_splits_without_a_yaml(create_dataset, lists):
    dataset = create_dataset(make_pairs("obj/a", "obj/b", "obj/c") | lists)
    stems = {name: [sample.path.stem for sample in dataset.split(name)] for name in dataset.split_names}
    assert (stems, dataset.list_warnings("train", "test")) == ({"train": ["a", "b"], "test": ["c"]}, [])


def test_each_split_uses_its_own_names_file(create_dataset):
    names = {"train/labels.txt": "cat\ndog", "val/classes.txt": "dog\ncat\nfox"}
    dataset = create_dataset(make_pairs("train/a", "val/b") | names)
    assert dataset.names == ("cat", "dog", "fox")
    assert (list_objects(dataset, "train"), list_objects(dataset, "val")) == ([("dog", DOG)], [("cat", DOG)])


def test_a_names_file_that_contradicts_the_yaml_is_rejected(create_dataset):
    with pytest.raises(DataError, match=r"classes\.txt: 'dog' is class 0, but it is class 1"):
        create_dataset(make_yolo_files() | {"labels/val/classes.txt": "dog\ncat"}).split()


@pytest.mark.parametrize("label_stem", ["caf%C3%A9", "cafe\u0301", "café.jpg"])
@pytest.mark.parametrize("settings", [{}, {"data.yaml": "val: images\nnc: 2"}])
def test_label_names_are_decoded(create_dataset, label_stem, settings):
    dataset = create_dataset({"images/café.jpg": IMAGE, f"labels/{label_stem}.txt": ROW} | settings)
    assert (list_objects(dataset), list_problem_kinds(dataset)) == ([("1", DOG)], [])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("point_count", [2, 4, 17])
@pytest.mark.parametrize("size_range", [(0.02, 0.2), (0.3, 0.8)])
@pytest.mark.parametrize("is_pose", [True, False])
def test_pose_rows_and_polygons_are_told_apart_without_kpt_shape(
    create_dataset, is_pose, size_range, point_count, seed
):
    rng = np.random.default_rng(seed)
    sizes = rng.uniform(*size_range, (40, 1, 2))
    centers = rng.uniform(sizes / 2, 1 - sizes / 2)
    if is_pose:
        points = np.hstack([centers, sizes, centers + sizes * rng.uniform(-0.5, 0.5, (40, point_count, 2))])
        expected = np.hstack([centers - sizes / 2, centers + sizes / 2]).reshape(-1, 4)
    else:
        angles = np.linspace(0, 2 * np.pi, point_count + 2, endpoint=False) + rng.uniform(0, 2 * np.pi, (40, 1))
        points = centers + sizes / 2 * np.dstack([np.cos(angles), np.sin(angles)])
        expected = np.hstack([points.min(1), points.max(1)])
    dataset = create_dataset(make_yolo_files("\n".join("1 " + " ".join(map(str, row.ravel())) for row in points)))
    np.testing.assert_allclose(dataset.split("val")[0].xyxy, expected * (200, 100, 200, 100), atol=1e-3)


def test_keypoints_are_ignored_if_the_yaml_declares_them(create_dataset):
    files = make_yolo_files("1 0.35 0.35 0.5 0.5 0.3 0.3 0.4 0.4", "val: images/val\nnc: 2\nkpt_shape: [2, 2]")
    assert list_objects(create_dataset(files)) == [("1", DOG)]


@pytest.mark.parametrize(
    ("path", "directory"),
    [("../datasets/pets", "datasets/pets"), ("sets/pets", "repo/sets/pets"), ("pets", "datasets/pets")],
)
def test_path_may_be_relative_to_the_repository_root(create_dataset, path, directory):
    files = {f"{directory}/{name}": content for name, content in make_yolo_files().items() if name != "data.yaml"}
    files["repo/data/pets.yaml"] = f"path: {path}\nval: images/val\nnames: [cat, dog]"
    assert list_objects(create_dataset(files, "repo/data/pets.yaml")) == [("dog", DOG)]


@pytest.mark.parametrize("path", ["images", "images/val"])
def test_an_image_directory_finds_its_labels(create_dataset, path):
    assert list_objects(create_dataset(make_yolo_files(), path)) == [("1", DOG)]


def test_an_image_may_have_the_stem_of_a_names_file(create_dataset):
    assert list_objects(create_dataset(make_pairs("labels"))) == [("1", DOG)]
