"""Invalid and oversized files, external data, and the import cache."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import fyolo
from fyolo.errors import ModelError
from fyolo.interchange.onnx import build_portable_onnx
from fyolo.model.onnx import IMPORT_CACHE, importer
from fyolo.model.opening import open_model
from tests.model.onnx.factories import Net, build_yolov8, save_file
from tests.random_models import make_random_model

EXTERNAL_DATA = {"save_as_external_data": True, "location": "weights.data"}


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FYOLO_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize(
    "content", [b"", b"version https://git-lfs", build_yolov8().SerializeToString()[:3000]], ids=len
)
def test_a_corrupt_file_is_rejected(tmp_path, content):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(ModelError, match=r"model.onnx: not an ONNX file.* export the file again"):
        fyolo.load(tmp_path / "model.onnx")


@pytest.mark.parametrize("suffix", [".onnx", ".safetensors", ".tflite"])
def test_a_huge_file_is_rejected_unread(tmp_path, suffix):
    (path := tmp_path / f"model{suffix}").touch()
    os.truncate(path, 3 << 30)
    with pytest.raises(ModelError, match="exceeds the limit"):
        fyolo.load(path)


def test_a_pytorch_checkpoint_gets_the_export_command():
    with pytest.raises(ModelError, match=r"`yolo export model='my best.pt' format=onnx`"):
        fyolo.load("my best.pt")


def test_an_export_of_fyolo_is_not_imported(tmp_path):
    (tmp_path / "model.onnx").write_bytes(build_portable_onnx(make_random_model(0, steps=0)))
    with pytest.raises(ModelError, match="Pass the model that it was exported from"):
        open_model(tmp_path / "model.onnx")


def repeat_doubling(net, x):
    for _ in range(40):
        x = net.Concat(x, x, axis=0)
    return x


@pytest.mark.parametrize(
    "build_constant",
    [
        lambda net: net.ConstantOfShape([1 << 20, 1 << 20]),
        lambda net: net.Range(0, 1 << 40, 1),
        lambda net: net.Expand(1.0, [1 << 27]),
        lambda net: net.Add(np.ones((1 << 14, 1)), np.ones(1 << 14)),
        lambda net: net.MatMul(*[net.ConstantOfShape([1024, 1024])] * 2),
        lambda net: repeat_doubling(net, net.ConstantOfShape([1 << 20])),
    ],
    ids=["fill", "range", "expand", "broadcast", "product", "doubling"],
)
def test_constant_folding_is_bounded(tmp_path, build_constant):
    net = Net()
    build_constant(net)
    with pytest.raises(ModelError, match="exceeds the limit"):
        open_model(save_file(tmp_path, build_yolov8(net)))


def test_sizes_are_bounded(tmp_path):
    def add_slow_block(net, x):
        for _ in range(100):
            x = net.MaxPool(x, kernel_shape=[31, 31], pads=[15] * 4)
        return x

    huge_tensor, huge_input = build_yolov8(), build_yolov8()
    huge_tensor.graph.initializer[0].dims[0] = 1 << 40
    huge_input.graph.input[0].type.tensor_type.shape.dim[2].dim_value = 100_000
    for file in (huge_tensor, huge_input, build_yolov8(Net((640, 640)), add_slow_block, bin_count=1)):
        with pytest.raises(ModelError, match=r"exceeds? the limit"):
            open_model(save_file(tmp_path, file))


@pytest.mark.parametrize("seed", range(40))
def test_a_mutated_graph_is_imported_or_rejected(tmp_path, seed):
    file, generator = build_yolov8(), np.random.default_rng(seed)
    node, other = (file.graph.node[index] for index in generator.integers(len(file.graph.node), size=2))
    if seed % 2 and (lists := [attribute.ints for attribute in node.attribute if attribute.ints]):
        lists[0][0] = int(generator.choice([0, -1, 1 << 40]))
    elif seed % 3:
        node.input[-1] = other.output[0]
    else:
        node.op_type = other.op_type
    try:
        assert open_model(save_file(tmp_path, file)).class_count == 3
    except ModelError as error:
        assert str(error).startswith(str(tmp_path))


def test_external_data_is_read_and_its_changes_are_noticed(tmp_path):
    expected = open_model(save_file(tmp_path, build_yolov8())).weights["1.weight"]
    path = save_file(tmp_path, build_yolov8(), **EXTERNAL_DATA)
    np.testing.assert_array_equal(open_model(path).weights["1.weight"], expected)
    values = np.fromfile(tmp_path / "weights.data", np.float32)
    values[: expected.size] *= 2
    values.tofile(tmp_path / "weights.data")
    np.testing.assert_array_equal(open_model(path).weights["1.weight"], 2 * expected)
    os.truncate(tmp_path / "weights.data", 100)
    with pytest.raises(ModelError, match=r"'weights.data' is truncated"):
        open_model(path)
    (tmp_path / "weights.data").unlink()
    with pytest.raises(ModelError, match=r"'weights.data' is missing"):
        open_model(path)


@pytest.mark.parametrize("location", ["../weights.data", "{directory}/weights.data", "link"])
def test_external_data_must_be_in_the_directory_of_the_file(tmp_path, location):
    file = onnx.load(save_file(tmp_path, build_yolov8(), **EXTERNAL_DATA), load_external_data=False)
    (directory := tmp_path / "inner").mkdir()
    (directory / "link").symlink_to(tmp_path / "weights.data")
    file.graph.initializer[0].external_data[0].value = location.format(directory=tmp_path)
    (directory / "model.onnx").write_bytes(file.SerializeToString())
    with pytest.raises(ModelError, match="is outside its directory"):
        open_model(directory / "model.onnx")


def test_a_later_process_does_not_import_onnx(tmp_path):
    open_model(path := save_file(tmp_path, build_yolov8()))
    script = (
        "import sys; sys.modules['onnx'] = None; from fyolo.model.opening import open_model; open_model(sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True)
    save_file(tmp_path, build_yolov8(class_count=2))
    assert (
        'pip install ".[onnx]"'
        in subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True).stderr
    )


def test_a_corrupt_cache_entry_is_replaced(tmp_path, monkeypatch):
    expected = open_model(path := save_file(tmp_path, build_yolov8())).weights
    (entry,) = IMPORT_CACHE.directory.iterdir()
    entry.write_bytes(entry.read_bytes()[:-400] + bytes(400))
    np.testing.assert_equal(open_model(path).weights, expected)
    monkeypatch.delattr(importer, "import_detector")
    np.testing.assert_equal(open_model(path).weights, expected)
