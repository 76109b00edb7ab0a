import numpy as np
import pytest

from fyolo.errors import OptionError
from fyolo.model.class_names import COCO, VOC, resolve_class_ids


@pytest.mark.parametrize(
    ("classes", "names", "ids"),
    [
        (14, VOC, [14]),
        (np.array([2, 0]), VOC, [2, 0]),
        ([], VOC, []),
        ("person", VOC, [14]),
        (["TV", "dining table", 3], VOC, [19, 10, 3]),
        (["aeroplane, Traffic_Light,", "7"], COCO, [4, 9, 7]),
        ("crane", ("crane", "dog", "crane"), [0, 2]),
        (["2", "nuts, salted"], ("2", "nuts, salted", "nuts"), [0, 1]),
        (2, ("2", "1", "0"), [2]),
    ],
)
def test_classes_are_selected_by_name_or_id(classes, names, ids):
    assert resolve_class_ids(classes, names) == ids


@pytest.mark.parametrize(
    "classes",
    [20, -1, "20", pytest.param("9" * 5000, id="5000 digits"), "-1", "", "person,unicorn", 1.0, [None], [[1]]],
)
def test_invalid_classes_are_rejected_with_the_valid_names(classes):
    with pytest.raises(OptionError, match=r"has no class .* aeroplane, bicycle"):
        resolve_class_ids(classes, VOC)
