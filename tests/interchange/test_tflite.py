import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from fyolo.interchange.per_op_quantization import PerOpInt8Model
from fyolo.interchange.tflite import build_engine_tflite, build_portable_tflite
from fyolo.interchange.tflite.flatbuffer import schema
from fyolo.model import reference
from fyolo.model.builder import GraphBuilder
from fyolo.model.opening import open_model
from fyolo.model.preprocessing import Preprocessing
from fyolo.runtime.engines.litert import Session
from tests.random_models import build_with_heads, calibrate_on_noise, make_random_model, make_random_pixels

seeds = st.integers(0, 9999)


def unpack_model(content):
    return schema.ModelT.InitFromPackedBuf(content)


def assert_delegated(content):
    """The whole graph is delegated if the single XNNPACK node reads the graph's input and writes all the outputs."""
    session = Session(content)
    (node,) = (op for op in session.interpreter._get_ops_details() if op["op_name"] == "DELEGATE")
    assert session.input["index"] in node["inputs"]
    assert set(node["outputs"]) == {output["index"] for output in session.outputs}


def build_all_files(model):
    yield from (build_portable_tflite(model), build_engine_tflite(model))
    yield from (
        build_portable_tflite(model, PerOpInt8Model(model, False)),
        build_engine_tflite(model, PerOpInt8Model(model, True)),
    )


@settings(max_examples=15)
@given(seeds)
def test_random_graphs_are_fully_delegated(seed):
    model = make_random_model(seed, steps=5)
    assume(all(node.window.stride <= node.window.size for node in model.graph if node.op == "maxpool"))  # its limit
    for content in build_all_files(calibrate_on_noise(model)):
        assert_delegated(content)


@pytest.mark.parametrize("cfg", ["yolo-lite/coco.cfg", "darknet/yolo-fastest-voc.cfg"])
def test_published_models_are_fully_delegated(shared, cfg):
    for content in build_all_files(calibrate_on_noise(open_model(shared / "models" / cfg, imgsz="96x160"))):
        assert_delegated(content)


@given(seeds)
def test_tflite_reference_kernels_run_the_export(seed):
    from ai_edge_litert.interpreter import OpResolverType

    model = make_random_model(seed, steps=4)
    session = Session(build_portable_tflite(model), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    pixels = make_random_pixels(model)
    for head, expected in zip(session.run(pixels), reference.forward(model, pixels), strict=True):
        np.testing.assert_allclose(head, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("size", "stride", "padding"), [(2, 2, 1), (2, 1, 1), (3, 2, 2), (5, 2, 4), (3, 3, 0), (13, 1, 12)]
)
@pytest.mark.parametrize("imgsz", [(8, 9), (3, 6)])
def test_max_pool_ignores_padding(imgsz, size, stride, padding):
    g = GraphBuilder()
    model = build_with_heads(g, [g.maxpool(g.conv(0, 4), size, stride, padding)], imgsz)
    model = replace(model, weights={**model.weights, "1.bias": np.full(4, -9, "f")})
    pixels = make_random_pixels(model)
    np.testing.assert_allclose(
        Session(build_portable_tflite(model)).run(pixels), reference.forward(model, pixels), atol=1e-4
    )


@settings(max_examples=10)
@given(seeds)
def test_int8_has_no_float_tensor_and_aligned_weights(seed):
    model = calibrate_on_noise(make_random_model(seed, steps=4))
    content = build_portable_tflite(model, PerOpInt8Model(model, float_heads=False))
    file = unpack_model(content)
    assert {tensor.type for tensor in file.subgraphs[0].tensors} == {schema.TensorType.INT8, schema.TensorType.INT32}
    start = np.frombuffer(content, np.uint8).ctypes.data
    assert {(buffer.data.ctypes.data - start) % 16 for buffer in file.buffers[1:]} == {0}


def test_metadata_describes_the_input_and_outputs():
    model = make_random_model(0, steps=0)
    names = ('caf\xe9 "x"\n<script>',) * model.class_count
    file = unpack_model(
        build_portable_tflite(
            replace(
                model, imgsz=(16, 40), preprocessing=Preprocessing("letterbox"), names=names, notes={"data": "/home"}
            )
        )
    )
    (entry,) = file.metadata
    actual = json.loads(bytes(file.buffers[entry.buffer].data))
    assert (entry.name, actual["imgsz"], actual["resize"], actual["notes"]) == (b"fyolo", [16, 40], "letterbox", {})
    assert (actual["names"], actual["heads"][0]["anchors"]) == (list(names), list(map(list, model.heads[0].anchors)))
