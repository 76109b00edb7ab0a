import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fyolo.errors import ModelError
from fyolo.model.darknet import read_darknet
from fyolo.model.heads import Head
from fyolo.model.ops import Concat, Slice
from tests.model.darknet.factories import NEW_COORDS, REGION, YOLO, write_cfg


def test_every_published_cfg_builds(shared):
    models = {cfg.stem: read_darknet(cfg) for cfg in shared.glob("models/*/*.cfg")}
    assert len(models) >= 25
    paper = models["tiny-yolov2-trial3-noBatch"]
    assert (paper.parameter_count, paper.macs, paper.preprocessing.resize, paper.names) == (
        572_317,
        240_004_352,
        "stretch",
        None,
    )
    tiny = models["yolov4-tiny"]
    assert tiny.output_shapes == [(13, 13, 255), (26, 26, 255)]


def test_a_route_takes_its_group_from_each_layer(tmp_path):
    cfg = write_cfg(tmp_path, f"[conv] filters=6 [conv] filters=12 [route] layers=-1,0 groups=3 group_id=1 {YOLO}")
    assert read_darknet(cfg).graph[3:6] == (Slice((2,), 4, 8), Slice((1,), 2, 4), Concat((3, 4)))


@pytest.mark.parametrize(
    ("layers", "head"),
    [
        (f"{YOLO} scale_x_y=1.05", Head.from_kind("output0", "yolo", ((15, 20), (4, 6)), 1.05)),
        ("[conv] filters=50 [yolo] num=2 anchors=1,2,3,4,", Head.from_kind("output0", "yolo", ((1, 2), (3, 4)))),
        (f"{REGION} thresh=.9 coords=4", Head.from_kind("output0", "region", ((1, 1.5), (3.2, 2)))),
    ],
)
def test_head_sections_set_the_coders(tmp_path, layers, head):
    assert read_darknet(write_cfg(tmp_path, layers)).heads == (head,)


def test_letter_box_sets_the_resize_rule(tmp_path):
    assert read_darknet(write_cfg(tmp_path, YOLO, "width=8 height=8 letter_box=1")).preprocessing.resize == "letterbox"


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", " \t\n\n\t").replace("=", "\t= ").replace(",", ",  "),
        lambda text: text.replace("\n", " # caf\xe9\n; filters=1\n"),
        lambda text: text.upper().rstrip(),
        lambda text: text.replace("[net]", "[network]\nbatch=1\nbatch=64\nwidth=24"),
        lambda text: text.replace("[conv]", "[convolutional]\ndilation=1\nstopbackward=1"),
    ],
)
def test_encoding_whitespace_and_comments_do_not_change_the_model(tmp_path, rewrite):
    cfg = write_cfg(tmp_path, YOLO)
    clean = read_darknet(cfg)
    cfg.write_bytes(rewrite(cfg.read_text()).encode())
    model = read_darknet(cfg)
    assert (model.graph, model.heads, model.imgsz) == (clean.graph, clean.heads, clean.imgsz)


# The line that the message must name is marked with "!".
@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (f"![sam] {YOLO}", "not a supported layer"),
        (f"[conv] filters=6 ![reorg] stride=2 {YOLO}", "must divide its 6 input channels"),
        (f"[conv] filters=4 [reorg] !reverse=1 {YOLO}", "only reverse=0"),
        (f"![net] {YOLO}", "not a supported layer"),
        (f"!time_steps=2 {YOLO}", "'time_steps'"),
        (f"[conv] !activation=selu {YOLO}", "'selu'"),
        (f"[conv] size=3 !dilation=2 {YOLO}", "Set pad=1"),
        (f"[conv] !stride_x=2 {YOLO}", "'stride_x'"),
        (f"[conv] !filter=8 {YOLO}", "spelling"),
        (f"[conv] !filters=8.5 {YOLO}", "Expected integers"),
        (f"[conv] !filters={'9' * 400} {YOLO}", "Expected integers"),
        (f"[conv] !filters=8 filters=9 {YOLO}", "different value on line 7"),
        (f"[conv] !filters {YOLO}", "key=value"),
        (f"![conv] filters=8 groups=2 {YOLO}", "groups=2 must divide"),
        (f"![conv] filters=100000 {YOLO}", "100,000 channels"),
        (f"![conv] stride=0 {YOLO}", "stride"),
        (f"![conv] size=17 {YOLO}", "output is empty"),
        (f"[conv] [upsample] !scale=.5 {YOLO}", "only scale=1"),
        (f"[conv] ![route] {YOLO}", "is missing layers"),
        (f"[conv] [route] !layers=-2 {YOLO}", "reads layer -2"),
        (f"[conv] [route] !layers=1 {YOLO}", "reads layer 1"),
        (f"[conv] filters=3 [route] layers=0 !groups=2 {YOLO}", "cannot split"),
        (f"[conv] filters=4 [route] layers=0 groups=2 !group_id=2 {YOLO}", "group 2 of 2"),
        (f"[conv] [max] stride=2 ![route] layers=0,1 {YOLO}", "unequal sizes"),
        (f"[conv] [conv] stride=2 ![shortcut] from=0 {YOLO}", "unequal shapes"),
        (f"{YOLO} ![conv]", "output of a detection layer"),
        (f"{YOLO} !new_coords=1", "activation=logistic"),
        (f"{NEW_COORDS} [route] !layers=0", "output of a detection layer"),
        (f"{YOLO} !scale_x_y=1,05", "point for decimals"),
        (f"{YOLO} !scale_x_y=nan", "Expected numbers"),
        (f"{REGION} !tree=9k.tree", "'tree'"),
        (f"{YOLO} [route] layers=0 [yolo] !classes=9 anchors=1,1", "the same"),
        ("[conv] filters=255 ![yolo] classes=1 anchors=1,1", "Set filters=6"),
        ("[conv] filters=25 [yolo] !mask=1 anchors=1,1", "mask from 0 to 0"),
        ("[conv] filters=25 [region] softmax=1 !anchors=1,08,1,19", "4 numbers in anchors"),
        ("[conv] filters=25 ![region] anchors=1,1", "only softmax=1"),
        pytest.param("[max] " * 1999 + "![max] [max]", "limit of 2,000", id="too many layers"),
    ],
)
def test_an_error_names_the_line(tmp_path, layers, message):
    marked = write_cfg(tmp_path, layers).read_text()
    line = marked.partition("!")[0].count("\n") + 1
    cfg = write_cfg(tmp_path, layers.replace("!", ""))
    with pytest.raises(ModelError, match=f"^{re.escape(str(cfg))}:{line}: .*{message}"):
        read_darknet(cfg)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", r"\[net\] section"),
        (b"<!DOCTYPE html>", r":1: expected \[net\]"),
        (b"[net]\nwidth=8\nheight=8\n[conv]", r"no \[yolo\] or \[region\]"),
        (b"[net]\nwidth=8", "is missing height"),
        (b"[net]\nwidth=8\nheight=80000", ":3: .* from 1 to 4096"),
        (b"[net]\nwidth=8\nheight=8\nchannels=4", ":4: .*4 channels"),
        (b"\x80\x02\xff", "not UTF-8"),
        pytest.param(b"#" * (2 << 20), "limit", id="huge"),
    ],
)
def test_an_invalid_cfg_is_rejected(tmp_path, content, message):
    (tmp_path / "model.cfg").write_bytes(content)
    with pytest.raises(ModelError, match=f"model.cfg.*{message}"):
        read_darknet(tmp_path / "model.cfg")


@given(data=st.data())
def test_any_value_builds_or_raises_model_error(tmp_path, data):
    layers = f"""[conv] filters=4 size=3 stride=1 padding=1 groups=1 [max] size=2 stride=1 padding=1 [shortcut] from=0
        [route] layers=0,1 groups=2 group_id=1 [upsample] stride=2 {YOLO}"""
    value = data.draw(st.integers(-3, 5) | st.sampled_from([10**30, "", "1,", ",", "1e999", "x"]))
    words = layers.split()
    for index, word in enumerate(words):
        changed = [*words[:index], f"{word.partition('=')[0]}={value}", *words[index + 1 :]]
        try:
            assert read_darknet(write_cfg(tmp_path, " ".join(changed))).macs > 0
        except ModelError as error:
            assert "model.cfg" in str(error)
