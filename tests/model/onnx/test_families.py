"""Each family's decoder, in generated and in published files, against ONNX Runtime."""

from functools import partial

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import fyolo
from fyolo.errors import ModelError
from fyolo.model.class_names import COCO
from fyolo.model.opening import open_model
from fyolo.model.preprocessing import FAMILY_PREPROCESSING
from tests.model.onnx import factories
from tests.model.onnx.factories import IMGSZ, Net, build_nanodet, build_selecting_yolo, build_yolov8, save_file
from tests.model.onnx.oracle import assert_boxes_match

# The file, then the expected family, box coder, selector and class count.
CASES = {
    "yolov8": (build_yolov8, "ultralytics", "dfl", "nms", 3),
    "yolov8-64-classes": (partial(build_yolov8, class_count=64), "ultralytics", "dfl", "nms", 64),
    "yolov8-nms": (partial(build_selecting_yolo, 16, True), "ultralytics", "dfl", "nms", 4),
    "yolov10": (partial(build_selecting_yolo, 16, False), "ultralytics", "dfl", "top_k", 4),
    "yolo26": (partial(build_selecting_yolo, 1, False), "ultralytics", "distance", "top_k", 4),
    "yolov5": (factories.build_yolov5, "ultralytics", "yolov5", "nms", 2),
    "yolov5-masks": (partial(factories.build_yolov5, mask_count=32), "ultralytics", "yolov5", "nms", 2),
    "yolox": (factories.build_yolox, "yolox", "yolox", "nms", 1),
    "yolox-4-classes": (partial(factories.build_yolox, 4), "yolox", "yolox", "nms", 4),
    "nanodet-plus": (build_nanodet, "nanodet", "dfl", "nms", 32),
    "picodet": (factories.build_picodet, "picodet", "dfl", "nms", 5),
    "rtmdet": (factories.build_rtmdet, "rtmdet", "distance", "nms", 2),
    "rtmdet-large": (partial(factories.build_rtmdet, True), "rtmdet", "distance", "nms", 2),
}


@pytest.mark.parametrize(("build", "family", "box_coder", "selector", "class_count"), CASES.values(), ids=CASES)
def test_generated_files_match_onnx_runtime(tmp_path, build, family, box_coder, selector, class_count):
    model = open_model(path := save_file(tmp_path, build()))
    assert (model.family, model.preprocessing) == (family, FAMILY_PREPROCESSING[family])
    assert (model.heads[0].box_coder.type, model.decoder.selector, model.class_count) == (
        box_coder,
        selector,
        class_count,
    )
    assert_boxes_match(model, path)


@pytest.mark.parametrize(
    ("name", "family", "imgsz"),
    [
        ("onnx/yolo26n-web", "ultralytics", (160, 128)),
        ("onnx/yolox-nano", "yolox", None),
        ("onnx/nanodet-plus-m-320", "nanodet", None),
        ("rivals/picodet-s-416", "picodet", None),
    ],
)
def test_published_files_match_onnx_runtime(shared, name, family, imgsz):
    model = open_model(path := shared / f"models/{name}.onnx", imgsz=imgsz)
    assert (model.family, model.names) == (family, COCO)
    assert_boxes_match(model, path, shared / "data/voc07/JPEGImages/000021.webp")


def test_the_native_engine_runs_a_fixed_size_file_at_another_size(tmp_path):
    detector = fyolo.load(save_file(tmp_path, build_yolov8()), imgsz=(96, 32))
    assert detector.engine.name == "native"
    assert_boxes_match(detector, save_file(tmp_path, build_yolov8(Net((96, 32)))))


def test_the_int8_hint_is_logged_once(tmp_path, caplog):
    path = save_file(tmp_path, build_yolov8(Net((96, 32))))
    fyolo.load(path, precision="fp32")
    assert caplog.text == ""
    fyolo.load(path)
    fyolo.load(path)
    assert caplog.text.count(f"fyolo quantize --model {path} --data") == 1


def test_nanodet_measures_from_the_center_of_a_cell(tmp_path):
    assert open_model(save_file(tmp_path, build_nanodet(level_count=3))).heads[0].box_coder.cell_offset == 0.5


@pytest.mark.parametrize(("task", "word", "class_count"), [("segment", "segmentation", 32), ("pose", "pose", 1)])
def test_other_tasks_give_their_boxes_and_say_so(tmp_path, caplog, task, word, class_count):
    model = open_model(path := save_file(tmp_path, build_yolov8(task=task, class_count=class_count)))
    assert f"a {word} model, of which fyolo computes only the boxes" in caplog.text
    assert model.class_count == class_count
    assert_boxes_match(model, path)


def test_a_float16_file_imports_as_float32(tmp_path):
    expected, file = open_model(save_file(tmp_path, build_yolov8())), build_yolov8()
    for tensor in file.graph.initializer:
        if tensor.data_type == TensorProto.FLOAT:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), tensor.name))
    file.graph.node.insert(0, helper.make_node("Cast", ["input"], ["image"], to=TensorProto.FLOAT16))
    file.graph.input[0].name = "input"
    model = open_model(save_file(tmp_path, file))
    assert (model.graph, model.decoder) == (expected.graph, expected.decoder)
    np.testing.assert_allclose(model.weights["1.weight"], expected.weights["1.weight"], rtol=1e-3, atol=1e-7)


def test_a_dynamic_file_has_the_size_in_its_metadata(tmp_path):
    file = build_yolov8(imgsz=str(list(IMGSZ)))
    for axis in (0, 2, 3):
        file.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = "size"
    assert open_model(save_file(tmp_path, file)).imgsz == IMGSZ


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{0: 'a', 2: \"c'\", 1: 'é'}", ("a", "é", "c'")),
        ('["a", "b", "c"]', ("a", "b", "c")),
        ('{"0": "a", "1": "b", "2": 7}', ("a", "b", "7")),
        ("['too', 'few']", None),
        ("list('abc')", None),
        ("[" * 1000, None),
    ],
    ids=range(6),
)
def test_class_names_come_from_the_metadata(tmp_path, text, expected):
    assert open_model(save_file(tmp_path, build_yolov8(names=text))).names == expected


def build_normalizing_yolov8():
    file = build_yolov8()
    file.graph.initializer.append(numpy_helper.from_array(np.float32(255), "divisor"))
    file.graph.node.insert(0, helper.make_node("Div", ["pixels", "divisor"], ["image"]))
    file.graph.input[0].name = "pixels"
    return file


@pytest.mark.parametrize("build", [partial(build_yolov8, bin_count=17), build_normalizing_yolov8], ids=["bins", "div"])
def test_unknown_preprocessing_is_asked_for(tmp_path, build):
    path = save_file(tmp_path, build())
    with pytest.raises(ModelError, match="Pass --preprocess"):
        open_model(path)
    model = open_model(path, preprocess="ultralytics std=0.1")
    assert (model.preprocessing.fill, model.preprocessing.std) == (114, (0.1,))
    assert_boxes_match(model, path)


@pytest.mark.parametrize("op", ["Relu", "Neg"])
def test_a_decoder_that_differs_in_one_op_is_rejected(tmp_path, op):
    net = Net()
    start, end, scores = factories.predict_boxes(net, net.build_pyramid(), 3, 16)
    path = save_file(tmp_path, net.build(net.Concat(getattr(net, op)(start), end, scores, axis=1)))
    with pytest.raises(ModelError, match=r"node \d+ .* \[64, 3\] channels .* 8x12 grid are not decoded .* --engine"):
        open_model(path)


def test_an_unknown_op_after_a_known_decoder_is_not_ignored(tmp_path):
    file = build_yolov8()
    file.graph.node.append(helper.make_node("Erf", [file.graph.output[0].name], ["result"]))
    file.graph.output[0].name = "result"
    with pytest.raises(ModelError, match=r"\(Erf\): this op is not supported"):
        open_model(save_file(tmp_path, file))
