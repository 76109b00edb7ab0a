"""Other programs' ONNX files, run as they are on ONNX Runtime and OpenVINO."""

from functools import partial

import numpy as np
import pytest
from onnx import helper

import fyolo
from fyolo.errors import ModelError, OptionError
from tests.model.onnx import factories
from tests.model.onnx.factories import IMGSZ, Net, build_selecting_yolo, build_yolov8, save_file
from tests.model.onnx.oracle import assert_boxes_match, make_image


def hide_heads(file):
    """Apply an op to the last convolutions that no known decoder has, so that only the outputs' shapes are known."""
    for index, node in reversed(list(enumerate(file.graph.node))):
        if node.op_type == "Conv" and len(node.input) == 3 and file.graph.node[index + 1].op_type != "Sigmoid":
            name, node.output[0] = node.output[0], f"hidden{index}"
            file.graph.node.insert(index + 1, helper.make_node("Sin", node.output, [name]))
    return file


def add_quantization(net, x):
    return net.DequantizeLinear(net.QuantizeLinear(x, 0.05, np.uint8(10)), 0.05, np.uint8(10))


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
@pytest.mark.parametrize(
    "build",
    [
        partial(build_yolov8, block=lambda net, x: net.Erf(x)),
        lambda: hide_heads(build_selecting_yolo(16, True, names="['a', 'b', 'c', 'd']")),
    ],
    ids=["backbone", "nms"],
)
def test_a_file_that_cannot_be_imported_runs_as_it_is(tmp_path, engine, build):
    path = save_file(tmp_path, build())
    with pytest.raises(ModelError, match=f"--engine {engine}"):
        fyolo.load(path)
    detector = fyolo.load(path, engine=engine)
    assert detector.engine.name == engine
    assert_boxes_match(detector, path)


@pytest.mark.parametrize(
    ("build", "class_count"),
    [
        (factories.build_yolox, 1),
        (factories.build_nanodet, 32),
        (lambda: hide_heads(build_yolov8(task="segment")), 3),
        (lambda: hide_heads(build_yolov8(task="pose", kpt_shape="[1, 3]")), 3),
        (lambda: hide_heads(factories.build_yolov5(class_count=1)), 1),
    ],
    ids=["yolox", "nanodet", "segment", "pose", "yolov5"],
)
def test_output_layouts(tmp_path, build, class_count):
    detector = fyolo.load(path := save_file(tmp_path, build()), engine="onnxruntime")
    assert len(detector.names) == class_count
    assert_boxes_match(detector, path)


def test_a_quantized_file_is_not_imported_but_runs_as_it_is(tmp_path):
    path = save_file(tmp_path, build_yolov8(block=add_quantization))
    with pytest.raises(ModelError, match=r"\(QuantizeLinear\): .* already quantized. Pass its fp32 export"):
        fyolo.load(path)
    detector = fyolo.load(path, engine="onnxruntime")
    assert detector.engine.detail.endswith("int8")
    assert_boxes_match(detector, path)


def test_what_the_file_does_not_show_is_asked_for(tmp_path):
    path = save_file(tmp_path, hide_heads(build_selecting_yolo(1, False)))
    with pytest.raises(OptionError, match="Pass --names"):
        fyolo.load(path, engine="onnxruntime")
    with pytest.raises(ModelError, match="class id 3, but has 2 names"):
        fyolo.load(path, engine="onnxruntime", names="a,b")(make_image(IMGSZ))
    path = save_file(tmp_path, hide_heads(factories.build_rtmdet()))
    with pytest.raises(ModelError, match="Pass --preprocess"):
        fyolo.load(path, engine="onnxruntime")
    assert_boxes_match(fyolo.load(path, engine="onnxruntime", preprocess="rtmdet"), path)


def test_other_layouts_and_conflicting_options_are_rejected(tmp_path):
    net = Net()
    for file in (net.build(net.build_pyramid()), hide_heads(build_yolov8())):
        helper.set_model_props(file, {"task": "obb"})
        with pytest.raises(ModelError, match="not laid out as in a supported family"):
            fyolo.load(save_file(tmp_path, file), engine="onnxruntime")
    path = save_file(tmp_path, build_yolov8())
    for options, message in (({"imgsz": 32}, "exported at 64x96"), ({"precision": "int8"}, "runs this file in fp32")):
        with pytest.raises(OptionError, match=message):
            fyolo.load(path, engine="onnxruntime", **options)
