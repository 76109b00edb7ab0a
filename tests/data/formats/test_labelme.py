import pytest

from fyolo.errors import DataError
from tests.data.factories import DOG, IMAGE, list_objects, list_problem_kinds


def make_shape(shape_type, *points, **fields):
    return {"label": "dog", "shape_type": shape_type, "points": points, "group_id": None} | fields


def make_files(*shapes):
    document = {"version": "5.5.0", "flags": {}, "shapes": shapes, "imagePath": "..\\img\\a.jpg", "imageData": None}
    return {"img/a.jpg": IMAGE, "json/a.json": document | {"imageHeight": 100, "imageWidth": 200}}


@pytest.mark.parametrize(
    ("shapes", "boxes", "problems"),
    [
        ([make_shape("Rectangle", (120, 60), (20, 10))], [DOG], []),
        ([make_shape(None, (20, 30), (50, 10), (120, 60))], [DOG], []),
        ([make_shape("circle", (50, 50), (53, 54))], [[45, 45, 55, 55]], []),
        ([make_shape("polygon", (x, 10), (x + 9, 10), (x, 60), group_id=0) for x in (20, 111)], [DOG], []),
        ([make_shape("point", (5, 5)), make_shape("mask", (20, 10), (120, 60))], [DOG], ["unsupported shape"]),
    ],
)
def test_shapes_become_boxes(create_dataset, shapes, boxes, problems):
    dataset = create_dataset(make_files(*shapes))
    assert (list_objects(dataset), list_problem_kinds(dataset)) == ([("dog", box) for box in boxes], problems)


def test_an_invalid_shape_is_rejected(create_dataset):
    with pytest.raises(DataError, match=r"a\.json: shapes\[0\]\.points\[1\]"):
        create_dataset(make_files(make_shape("rectangle", (1, 2), (3,))))
