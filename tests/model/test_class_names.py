import pytest

from fyolo.errors import ModelError
from fyolo.model.class_names import COCO, VOC, match_names, read_names


@pytest.mark.parametrize(
    ("source", "names"),
    [("voc", VOC), ("COCO", COCO), (["a b", 7], ("a b", "7")), ("cat, hot dog", ("cat", "hot dog")), ("a,", ("a",))],
)
def test_inline_names(source, names):
    assert read_names(source) == names


@pytest.mark.parametrize(
    "text", ["caf\xe9\nhot dog, large\n", "\ufeffcaf\xe9\r\nhot dog, large", "\n caf\xe9\t\n\nhot dog, large \n\n"]
)
def test_a_names_file_may_have_a_bom_and_blank_lines(tmp_path, text):
    path = tmp_path / "a,b.names"
    path.write_bytes(text.encode())
    assert read_names(path) == read_names(str(path)) == ("caf\xe9", "hot dog, large")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.names", b" \n", "contains no names"),
        ("a.names", "cat".encode("utf-16"), "Save it as UTF-8"),
        ("data.yaml", b"nc: 2\nnames: [a, b]", "not a names file"),
        ("absent, too.names", None, "No such file"),
    ],
)
def test_invalid_files_are_rejected(tmp_path, name, content, message):
    if content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ModelError, match=f"{name}: .*{message}"):
        read_names(str(tmp_path / name))


@pytest.mark.parametrize(
    ("names", "candidates", "matches"),
    [
        (["tv", "dog", "yeti"], ["dog", "tvmonitor"], [1, 0, None]),
        (["Traffic_Light", "tv/monitor"], ["tv", "traffic light"], [1, 0]),
        (["sofa", "couch"], ["couch", "sofa"], [1, 0]),
        (["caf\xe9 dog"], ["cafe", "cafe\u0301\xa0dog"], [1]),
        (["Car", "car"], ["car"], [None, 0]),
    ],
)
def test_match_names(names, candidates, matches):
    assert match_names(names, candidates) == matches


def test_coco_has_every_voc_class():
    assert len(set(match_names(VOC, COCO)) - {None}) == 20


def test_the_built_in_names_are_in_darknets_order(shared):
    assert read_names(shared / "models/darknet/voc.names") == VOC
    assert match_names(read_names(shared / "models/darknet/coco.names"), COCO) == list(range(80))
