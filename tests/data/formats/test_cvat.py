import pytest

from fyolo.errors import DataError
from tests.data.factories import DOG, IMAGE, list_objects, list_problem_kinds

BOX = '<box label="dog" occluded="0" xtl="20.00" ytl="10.00" xbr="120.00" ybr="60.00"/>'
LABELS = "".join(
    f"<label><name>{name}</name><type>{type}</type></label>"
    for name, type in (("fox", "any"), ("night", "tag"), ("dog", "rectangle"))
)


def make_xml(body):
    meta = f"<meta><task><labels>{LABELS}</labels></task></meta>"
    return f'<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n<version>1.1</version>{meta}{body}</annotations>'


def make_files(shapes, name="a.jpg", image="images/a.jpg"):
    return {
        image: IMAGE,
        "annotations.xml": make_xml(f'<image name="{name}" width="200" height="100">{shapes}</image>'),
    }


@pytest.mark.parametrize(
    ("shapes", "box", "problems"),
    [
        (BOX + '<tag label="night"/>', DOG, []),
        (BOX.replace("/>", ' rotation="90"/>').replace("120", "60"), [15, 15, 65, 55], []),
        ('<polygon label="dog" points="20,30;50,10;120,60"/>', DOG, []),
        ('<ellipse label="dog" cx="50" cy="50" rx="10" ry="10" rotation="45"/>', [40, 40, 60, 60], []),
        ('<mask label="dog" rle="0, 5000" left="20" top="10" width="100" height="50"/>', DOG, []),
        (BOX + '<polyline label="dog" points="1,1;5,5"/>', DOG, ["unsupported shape"]),
    ],
)
@pytest.mark.parametrize("path", [".", "annotations.xml"])
def test_shapes_become_boxes(create_dataset, shapes, box, problems, path):
    dataset = create_dataset(make_files(shapes), path)
    assert (dataset.names, list_objects(dataset)) == (("fox", "dog"), [("dog", box)])
    assert list_problem_kinds(dataset) == problems


def test_video_frames_are_listed_without_a_suffix(create_dataset):
    assert list_objects(create_dataset(make_files(BOX, "frame_000000", "images/frame_000000.PNG"))) == [("dog", DOG)]


def test_subsets_are_splits_with_their_own_directories(create_dataset):
    xml = make_xml("".join(f'<image name="a.jpg" subset="{name}">{BOX}</image>' for name in ("Train", "Validation")))
    dataset = create_dataset({"annotations.xml": xml, "images/Train/a.jpg": IMAGE, "images/Validation/a.jpg": IMAGE})
    assert [dataset.split(name)[0].path.parent.name for name in ("train", "val")] == ["Train", "Validation"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (make_files(BOX.replace("xtl", "x")), "image 'a.jpg': the attribute 'xtl' is missing"),
        (make_files(BOX.replace("60.00", "nan")), "finite"),
        (make_files("<box"), "not valid XML.*line 3"),
        ({"annotations.xml": make_xml(f'<track label="dog">{BOX}</track>')}, "CVAT for images"),
    ],
)
def test_invalid_xml_is_rejected(create_dataset, files, message):
    with pytest.raises(DataError, match=rf"annotations\.xml.*{message}"):
        create_dataset(files)
