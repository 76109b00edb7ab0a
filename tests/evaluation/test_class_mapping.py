import pytest

from fyolo.errors import OptionError
from fyolo.evaluation.class_mapping import ClassMapping, match_classes
from fyolo.model.class_names import COCO, VOC


@pytest.mark.parametrize(
    ("model", "data", "expected"),
    [
        (["tv", "Dog", "fox"], ["cat", "dog", "tvmonitor"], ClassMapping([2, 1, None], ["fox"], ["cat"])),
        (["a", "a"], ["a", "a"], ClassMapping([0, 1], [], [])),
        (["cat", "dog", "fox"], ["0", "1"], ClassMapping([0, 1, None], ["fox"], [])),
        (["1", "0"], ["0", "1"], ClassMapping([1, 0], [], [])),
    ],
)
def test_matches(model, data, expected):
    assert match_classes(model, data) == expected


def test_coco_has_all_of_vocs_classes():
    mapping = match_classes(COCO, VOC)
    assert (len(mapping.model_only), mapping.data_only) == (60, [])


@pytest.mark.parametrize(("model", "message"), [(["0", "1"], "has no class names"), (VOC, "aeroplane.* and 12 more")])
def test_disjoint_classes_are_rejected(model, message):
    with pytest.raises(OptionError, match=f"{message}.*--names"):
        match_classes(model, ["ball", "robot"])
