import cProfile
from pathlib import Path

import pytest

from fyolo.data.matching import ImageIndex
from fyolo.errors import DataError
from tests.data.factories import (
    DOG,
    IMAGE,
    ROW,
    list_objects,
    list_problem_kinds,
    make_image,
    make_voc_files,
    make_voc_object,
    make_voc_xml,
)

HEAD_PART_XML = make_voc_object("head", (30, 20, 40, 30)).replace("object", "part")


@pytest.mark.parametrize(
    ("xml", "boxes", "problems"),
    [
        (make_voc_xml(size=(0, 0)), [DOG], []),
        (make_voc_xml(size=("", "unknown")), [DOG], []),
        (make_voc_xml(size=(400, 200)), [DOG], ["wrong size"]),
        (make_voc_xml(size=(100, 50)), [DOG], ["wrong size"]),
        (make_voc_xml(make_voc_object(xyxy=(11, 6, 60, 30)), size=(100, 50)), [DOG], ["resized"]),
        (make_voc_xml(make_voc_object(extra=HEAD_PART_XML)), [DOG], []),
        (make_voc_xml(make_voc_object("\n dog ", (120, 60, 21, 11))), [DOG], []),
        (make_voc_xml(make_voc_object(xyxy=("21.5", " 11,5 ", "1.2e2", 60))), [[20.5, 10.5, 120, 60]], []),
        (make_voc_xml(make_voc_object(xyxy=(1, 0, 200, 100))), [[0, 0, 200, 100]], []),
        (make_voc_xml(make_voc_object(xyxy=(21, 11, 205, 60))), [[20, 10, 200, 60]], ["clipped"]),
        (make_voc_xml(make_voc_object(xyxy=(50, 50, 50, 50)), make_voc_object()), [DOG], ["empty box"]),
    ],
)
def test_xml_variants_are_parsed(create_dataset, xml, boxes, problems):
    dataset = create_dataset(make_voc_files(xml))
    assert (list_objects(dataset), list_problem_kinds(dataset)) == ([("dog", box) for box in boxes], problems)


def test_class_names_are_unicode_normalized(create_dataset):
    variants = ("caf\xe9 dog", "cafe\u0301 dog", "caf\xe9\xa0dog", "caf\xe9  dog")
    assert create_dataset(make_voc_files(make_voc_xml(*map(make_voc_object, variants)))).names == ("caf\xe9 dog", "cat")


def test_difficult_flag_is_parsed(create_dataset):
    flags = {"1": True, "0": False, "True": True, "": False, "Unspecified": False}
    objects = [make_voc_object(f"dog {flag}", extra=f"<difficult>{flag}</difficult>") for flag in flags]
    assert create_dataset(make_voc_files(make_voc_xml(*objects))).split()[0].difficult.tolist() == [*flags.values()]


@pytest.mark.parametrize(
    ("xml", "message"),
    [
        ("\n" + make_voc_xml(make_voc_object("R&D")), "line 7: not valid XML"),
        (make_voc_xml(make_voc_object(), make_voc_object(xyxy=(1, 1, "1,234", 9))), "object 2: <xmax> is '1,234'"),
        (make_voc_xml(make_voc_object(xyxy=(1, "", 9, 9))), "<ymin> is ''"),
        (make_voc_xml(make_voc_object("")), "needs a <name>"),
        (make_voc_xml(make_voc_object(extra="<difficult>maybe</difficult>")), "Write 0 or 1"),
        (
            make_voc_xml(make_voc_object(xyxy=(1, 1, 390, 190)), size=(400, 200)),
            "labeled as 400x200, but is 200x100",
        ),
        ("<annotations><image/></annotations>", "not VOC XML"),
    ],
)
def test_invalid_xml_is_rejected(create_dataset, xml, message):
    with pytest.raises(DataError, match=rf"b\.xml.*{message}"):
        create_dataset(make_voc_files(xml)).split()


@pytest.mark.parametrize(
    ("images", "xmls", "path"),
    [
        (".", ".", "."),
        ("images", "annotations", "."),
        ("JPEGImages", "ANNOTATIONS", "ANNOTATIONS"),
        ("img", "xmls", "."),
        ("Images", "Images", "Images"),
        (".", "labels", "."),
    ],
)
def test_a_dataset_without_split_lists_has_one_split(create_dataset, images, xmls, path):
    files = {f"{images}/a.JPG": IMAGE, f"{images}/b.jpg": IMAGE, f"{images}/c.jpg": IMAGE}
    dataset = create_dataset(
        files | {f"{xmls}/a.XML": make_voc_xml(), f"{xmls}/b.xml": "", f"{xmls}/gone.xml": make_voc_xml()}, path
    )
    assert [len(sample.xyxy) for sample in dataset.split()] == [1, 0, 0]
    assert (dataset.split_names, list_objects(dataset), list_problem_kinds(dataset)) == (
        ("train",),
        [("dog", DOG)],
        ["no image"],
    )


@pytest.mark.parametrize(
    ("image", "xml"),
    [
        ("{split}/1.jpg", "{split}/1.xml"),
        ("{split}/img/1.jpg", "{split}/ann/1.xml"),
        ("images/{split}/1.jpg", "annotations/{split}/1.xml"),
        ("images/{split}/{split}.jpg", "annotations/{split}.xml"),
        ("images/{split}.jpg", "annotations/{split}/{split}.xml"),
    ],
)
def test_splits_by_directory(create_dataset, image, xml):
    files = {image.format(split=split): IMAGE for split in ("train", "valid")}
    dataset = create_dataset(
        files | {xml.format(split=split): make_voc_xml(make_voc_object(split)) for split in ("train", "valid")}
    )
    assert (list_objects(dataset, "train"), list_objects(dataset, "val")) == ([("train", DOG)], [("valid", DOG)])
    assert "valid" in str(dataset.split("val")[0].path.relative_to(dataset.path))


def test_the_official_layout(create_dataset):
    extra = {"ImageSets/Main/dog_val.txt": "b  1\n", "ImageSets/Layout/val.txt": "a\n", "labels/b.txt": ROW}
    masks = {f"{directory}/b.png": make_image(size=(9, 9)) for directory in ("ClassMasks", "SegmentationClass")}
    files = make_voc_files() | extra | masks | {"ImageSets/Main/val.txt": "b.jpg\ngone\n"}
    dataset = create_dataset({f"VOCdevkit/VOC2007/{name}": content for name, content in files.items()})
    assert (dataset.split_names, list_objects(dataset), list_problem_kinds(dataset)) == (
        ("train", "val"),
        [("dog", DOG)],
        ["missing", "unused"],
    )


def test_two_annotations_of_one_image_are_rejected(create_dataset):
    with pytest.raises(DataError, match=r"b\.jpg: both .* label it"):
        create_dataset(make_voc_files() | {"xmls/b.xml": make_voc_xml(make_voc_object("cat"))})


@pytest.mark.parametrize(
    ("shape", "box"),
    [
        ("<polygon><x1>20</x1><y1>10</y1><x2>120</x2><y2>30</y2><x3>50</x3><y3>60</y3></polygon>", DOG),
        ("<robndbox><cx>70</cx><cy>35</cy><w>50</w><h>100</h><angle>1.5707963268</angle></robndbox>", DOG),
        (
            "<bndbox><xmin>21</xmin><ymin>31</ymin><xmax>60</xmax><ymax>40</ymax></bndbox>"
            "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>",
            [35, 15, 45, 55],
        ),
    ],
)
def test_rotated_boxes_and_polygons(create_dataset, shape, box):
    xml = make_voc_xml(f"<object><name>dog</name>{shape}</object>")
    assert list_objects(create_dataset(make_voc_files(xml))) == [("dog", box)]


def test_class_lists_define_the_splits_that_have_no_list(create_dataset):
    files = {name: content for name, content in make_voc_files().items() if "ImageSets" not in name}
    lists = {"cat_train": "a.jpg 1", "dog_train": "a.jpg -1", "cat_val": "b -1", "dog_val": "b  1"}
    dataset = create_dataset(files | {f"ImageSets/Main/{name}.txt": text for name, text in lists.items()})
    assert (list_objects(dataset, "train"), list_objects(dataset, "val")) == ([("cat", DOG)], [("dog", DOG)])
    assert list_problem_kinds(dataset, "train") == []


def test_a_listed_stem_that_several_directories_have_is_skipped(create_dataset):
    pair = {"JPEGImages/{}/c.jpg": IMAGE, "Annotations/{}/c.xml": make_voc_xml()}
    files = {name.format(directory): content for name, content in pair.items() for directory in ("day", "night")}
    dataset = create_dataset(make_voc_files() | files | {"ImageSets/Main/val.txt": "c"})
    assert (dataset.read_split().samples, list_problem_kinds(dataset)) == ([], ["ambiguous"])


@pytest.mark.parametrize(("images", "xmls"), [("images/{}", "annotations/{}"), ("{}/shots", "{}/boxes")])
def test_matching_is_linear_in_the_directory_count(images, xmls):
    def count_calls(directory_count):
        image_files, xml_files = (
            [Path("/set", template.format(f"clip{index}"), name) for index in range(directory_count)]
            for template, name in ((images, "0.jpg"), (xmls, "0.xml"))
        )
        with cProfile.Profile() as profile:
            matches = ImageIndex(image_files, xml_files).matches
        assert [match.images for match in matches.values()] == [[image] for image in image_files]
        return sum(entry.callcount for entry in profile.getstats())

    assert count_calls(1000) < 20 * count_calls(100)
