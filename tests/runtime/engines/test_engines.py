import os
import select
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fyolo.errors import ModelError, OptionError
from fyolo.model import reference
from fyolo.model.builder import GraphBuilder
from fyolo.runtime.engines import ENGINES, load_engine
from tests.model.test_file import VERSION_1
from tests.random_models import build_with_heads, make_random_model, make_random_pixels

every_engine = pytest.mark.parametrize("name", ENGINES)


def assert_matches_reference(engine, model):
    pixels = make_random_pixels(model)
    pixels.flags.writeable = False
    for head, expected in zip(engine.forward(pixels), reference.forward(model, pixels), strict=True):
        assert head.flags.c_contiguous
        np.testing.assert_allclose(head, expected, rtol=1e-4, atol=1e-4, strict=True)  # too tight for 16-bit floats


@every_engine
@given(seed=st.integers(0, 9999), threads=st.integers(1, 2))
def test_random_graphs(name, seed, threads):
    model = make_random_model(seed)
    assert_matches_reference(load_engine(name, model, "fp32", threads), model)


@every_engine
def test_an_image_that_is_read_by_more_than_convolutions(name):
    g = GraphBuilder()
    model = build_with_heads(g, [g.concat(g.conv(0, 4, 3), g.maxpool(0, 3, 1)), 0], (9, 12))
    assert_matches_reference(load_engine(name, model), model)


@every_engine
def test_results_are_not_overwritten_by_other_threads_or_frames(name):
    model = make_random_model(3)
    engine = load_engine(name, model)
    frames = [make_random_pixels(model, seed) for seed in range(200)]
    expected = [[head.copy() for head in engine.forward(frame)] for frame in frames]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_equal(list(pool.map(engine.forward, frames)), expected)


def test_bfloat16_is_close_to_but_distinct_from_float32():
    g = GraphBuilder()
    model = build_with_heads(g, [g.conv(g.conv(0, 32, 3), 32, 3)], (16, 16))
    pixels = make_random_pixels(model)
    try:
        engine = load_engine("openvino", model, "bf16")
    except OptionError as error:
        assert "no bfloat16" in str(error)
    else:
        assert engine.detail.endswith("bf16")
        assert 1e-3 < abs(engine.forward(pixels)[0] - reference.forward(model, pixels)[0]).max() < 0.2


@pytest.mark.parametrize(
    ("name", "precision", "message"),
    [("tensorrt", "fp32", "native, onnxruntime, openvino, litert"), ("onnxruntime", "bf16", "Choose fp32")],
)
def test_invalid_engine_or_precision_is_rejected(name, precision, message):
    with pytest.raises(OptionError, match=message):
        load_engine(name, make_random_model(0), precision)


@every_engine
def test_a_model_without_weights_is_rejected(name):
    with pytest.raises(ModelError, match="no weights"):
        load_engine(name, replace(make_random_model(0), weights=None))


INFERENCE_SCRIPT = """
import sys, numpy
from fyolo.model.opening import open_model
from fyolo.runtime.engines import load_engine
model = open_model(sys.argv[1])
load_engine(sys.argv[2], model).forward(numpy.zeros(model.shapes[0], "uint8"))
"""


@pytest.mark.parametrize(("name", "extra"), [("onnxruntime", "export"), ("openvino", "engines"), ("litert", "export")])
def test_a_missing_package_names_its_extra(name, extra):
    block_imports = f"import sys; sys.modules['onnx'] = sys.modules['flatbuffers'] = sys.modules['{name}'] = None"
    script = block_imports + INFERENCE_SCRIPT
    run = subprocess.run([sys.executable, "-c", script, VERSION_1, name], capture_output=True, text=True)
    assert f"needs the '{extra}' extra" in run.stderr


@every_engine
def test_no_telemetry(name, tmp_path):
    """The environment is minimal, because both runtimes disable telemetry if they detect CI. The proxy is a mock."""
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        environment = dict.fromkeys(["http_proxy", "https_proxy"], f"http://127.0.0.1:{proxy.getsockname()[1]}")
        environment |= dict.fromkeys(["HOME", "TMPDIR"], str(tmp_path)) | {"PATH": os.defpath}
        subprocess.run(
            [sys.executable, "-c", INFERENCE_SCRIPT, VERSION_1, name], env=environment, cwd=tmp_path, check=True
        )
        assert not select.select([proxy], [], [], 0)[0]
    assert list(tmp_path.rglob("*")) == []
