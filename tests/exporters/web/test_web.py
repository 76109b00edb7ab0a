"""The export and its module, in Node."""

import json
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import fyolo
from fyolo.errors import OutputError
from fyolo.exporters import web
from fyolo.exporters.web import build_web_files, export_web
from fyolo.exporters.web.verification import find_node, verify_in_node
from fyolo.exporters.web.wasm import FORMATS, compile_wasm
from fyolo.model.preprocessing import Preprocessing
from tests.cli.runner import run_cli
from tests.model.test_file import VERSION_1
from tests.random_models import calibrate_on_noise, make_random_model, randomize_weights


@pytest.fixture(scope="module")
def node():
    return find_node() or pytest.skip("Node 26 or later is not installed")


@pytest.fixture(scope="module")
def model():
    return replace(
        calibrate_on_noise(make_random_model(6)), preprocessing=Preprocessing("letterbox"), names=("cat", "dog")
    )


@pytest.fixture(scope="module")
def evaluate(node, model, tmp_path_factory):
    """A function that returns the value of a JavaScript expression, or its error message."""
    directory = tmp_path_factory.mktemp("web") / "a site #1"
    export_web(model, directory, "int8")

    def evaluate(expression, data=b""):
        script = f"""
            import {{ readFileSync }} from "node:fs";
            import {{ load }} from "./fyolo.js";
            const data = readFileSync(0), detector = await load();
            const tiny = {{ data: new Uint8Array(24), width: 3, height: 2 }};
            console.log(JSON.stringify(await (async () => {expression})().catch((error) => error.message)));"""
        command = [node, "--input-type=module", "--eval", script]
        return json.loads(subprocess.run(command, input=data, cwd=directory, stdout=subprocess.PIPE, check=True).stdout)

    return evaluate


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("seed", range(4))
def test_random_models_pass_verification(node, tmp_path, seed, precision):
    assert export_web(calibrate_on_noise(make_random_model(seed)), tmp_path / "site", precision)


@pytest.mark.parametrize(
    ("corrupt_part", "message"), [("weights", "disagrees with its model"), ("code", "does not run in Node")]
)
def test_a_corrupt_export_fails_verification(node, model, corrupt_part, message):
    files = build_web_files(randomize_weights(model, seed=99), "fp32") | (
        {"model.wasm": b"\0asm"} if corrupt_part == "code" else {}
    )
    with pytest.raises(OutputError, match=message):
        verify_in_node(node, files, model, "fp32")


def test_without_node_the_export_is_unverified(model, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert export_web(model, tmp_path / "site", "fp32") is False
    assert (tmp_path / "site/model.wasm").read_bytes() == compile_wasm(model, "fp32")


def test_the_command(node, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = "export", "--model", VERSION_1, "--format", "web"
    assert "always returns final boxes" in run_cli(*command, "--raw").stderr
    assert run_cli(*command)[:2] == (0, "version-1.web\n")
    assert "Checked against the model" in run_cli(*command, "--out", "version-1.web").stderr
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "Not checked" in run_cli(*command, "--out", "version-1.web").stderr


def test_a_failed_check_writes_nothing(node, model, tmp_path, monkeypatch):
    monkeypatch.setattr(web, "compile_wasm", lambda *_: b"")
    with pytest.raises(OutputError):
        export_web(model, tmp_path / "site", "fp32")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("format", "size_hw", "padding", "options"),
    [
        *((format, (45, 62 if format in ("yuyv", "uyvy") else 61), 0, {}) for format in FORMATS),
        ("rgb", (1, 1), 0, {}),
        ("rgba", (900, 700), 12, {}),  # makes the memory grow
        ("rgba", (45, 61), 0, {"classes": ["dog"], "iou": 0.9}),
        ("rgba", (45, 61), 0, {"classes": 0, "conf": 0, "iou": 1, "max_det": 10**12}),
        ("rgba", (45, 61), 0, {"max_det": 2}),
    ],
)
def test_boxes_match_python(evaluate, model, format, size_hw, padding, options):
    (height, width), options = size_hw, {"conf": 0.05} | options
    channel_count = {"grey": 1, "yuyv": 2, "uyvy": 2}.get(format, len(format))
    rows = np.random.default_rng(0).integers(0, 256, (height, width * channel_count + padding), np.uint8)
    expected = fyolo.load(model)(
        rows[:, : width * channel_count].reshape(height, width, channel_count), pixel_format=format, **options
    )
    frame = {"width": width, "height": height, "format": format} | ({"stride": rows.shape[1]} if padding else {})
    settings = json.dumps(options).replace("max_det", "maxDet")
    actual = evaluate(f"detector.detect({{ data, ...{json.dumps(frame)} }}, {settings})", rows.tobytes())
    assert len(actual) == len(expected) > 0
    assert [(box["classId"], box["name"]) for box in actual] == [(n, model.names[n]) for n in expected.class_id]
    np.testing.assert_allclose([box["xyxy"] for box in actual], expected.xyxy, atol=1e-2)
    np.testing.assert_allclose([box["confidence"] for box in actual], expected.confidence, atol=1e-5)


@pytest.mark.parametrize("source", ['"model.wasm"', 'readFileSync("model.wasm")', "undefined, { relaxedSimd: false }"])
def test_load_arguments(evaluate, model, source):
    properties = evaluate(
        f"load({source}).then((loaded) => [loaded.names, loaded.height, loaded.width, loaded.precision])"
    )
    assert properties == [["cat", "dog"], *model.imgsz, "int8"]


def test_an_empty_class_filter_returns_no_boxes(evaluate):
    every, none = evaluate("[null, []].map((classes) => detector.detect(tiny, { conf: 0, classes }).length)")
    assert every > 0 == none


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("detector.detect(tiny, { conf: 25 })", "from 0 to 1"),
        ("detector.detect(tiny, { iou: NaN })", "from 0 to 1"),
        ("detector.detect(tiny, { classes: ['cow'] })", 'no class "cow". Its classes are: cat, dog'),
        ("detector.detect(tiny, { classes: [2] })", "no class 2"),
        ("detector.detect({ ...tiny, width: 4 })", "24 bytes are not 2 rows of 4 rgba pixels"),
        ("detector.detect({ ...tiny, format: 'rgb' })", "24 bytes are not 2 rows of 3 rgb pixels"),
        ("detector.detect({ ...tiny, stride: -12 })", "Check the size, format and stride"),
        ("detector.detect({ ...tiny, format: 'cmyk' })", "Choose from rgba"),
        ("detector.detect({ ...tiny, format: 'uyvy' })", "must be even, not 3"),
        ("detector.detect({ ...tiny, width: 20000 })", "from 1 to 16384"),
        ("detector.detect({ ...tiny, data: new Float32Array(24) })", "must be bytes"),
        ("detector.detect('photo.jpg')", "Pass an image"),
        ("load(readFileSync('model.wasm').subarray(0, 999))", "a complete model.wasm"),
        ("load(new Uint8Array([0, 97, 115, 109, 1, 0, 0, 0]))", "not a model that"),
    ],
)
def test_invalid_arguments_are_rejected(evaluate, expression, message):
    assert message in evaluate(expression)
