"""The public names of the `fyolo` package."""

import inspect
import json
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import skimage.data
import typer
from PIL import Image

import fyolo
from fyolo.cli import app
from fyolo.errors import DataError, ImageError, OptionError
from fyolo.model.builder import GraphBuilder
from fyolo.model.file import load_model, save_model
from fyolo.model.opening import open_model
from tests.cli.runner import run_cli
from tests.random_models import build_with_heads
from tests.training.synthetic_dataset import write_shapes

DOCS = Path(__file__).parents[1] / "docs"


@pytest.fixture
def model(tmp_path, monkeypatch):
    """A model in the current directory, next to the dataset `data`."""
    monkeypatch.chdir(tmp_path)
    g = GraphBuilder()
    save_model(build_with_heads(g, [g.conv(0, 8, 3, 4)], (24, 32), names=("red", "green")), "m.safetensors")
    write_shapes(Path("data"))
    return "m.safetensors"


def run_python(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True)


@pytest.mark.parametrize(
    ("name", "cli_only", "python_only"),
    [
        ("val", {"json"}, {"progress"}),
        ("quantize", set(), set()),
        ("export", set(), set()),
        ("train", set(), {"quiet"}),
    ],
)
def test_command_options_match_function_keywords(name, cli_only, python_only):
    options = {
        option.opts[0].removeprefix("--").replace("-", "_"): option
        for option in typer.main.get_command(app).commands[name].params
    }
    keywords = inspect.signature(getattr(fyolo, name)).parameters
    assert (options.keys() - keywords.keys(), keywords.keys() - options.keys()) == (cli_only, python_only)
    for key in options.keys() & keywords.keys():
        assert keywords[key].annotation is not inspect.Parameter.empty, key
        assert options[key].required or options[key].default == keywords[key].default, key


def test_version_is_the_distribution_version():
    assert fyolo.__version__ == version("faster-yolo-lite")
    assert {"__version__", *fyolo.__all__} == set(dir(fyolo))


def test_public_signatures_are_readable_without_extras():
    output = run_python("""if True:
        import inspect, pydoc, sys
        sys.modules.update(dict.fromkeys(["torch", "av", "onnx", "faster_coco_eval", "matplotlib", "supervision"]))
        import fyolo
        from fyolo.api import export, quantize, val
        from fyolo.runtime.stream import FrameDetections

        results = val.ValResult, quantize.QuantizeResult, export.ExportResult, FrameDetections
        for member in (*(getattr(fyolo, name) for name in fyolo.__all__ if name != "FyoloError"), *results):
            inspect.signature(member)
            for _, method in inspect.getmembers(member, inspect.isfunction):
                inspect.signature(method)
        print(pydoc.render_doc(fyolo, renderer=pydoc.plaintext))
        try:
            fyolo.train("data")
        except fyolo.FyoloError as error:
            print("Raised:", error)""")
    assert "max_det" in output and "Raised: This needs the 'train' extra" in output


def test_importing_the_package_and_the_cli_loads_no_heavy_module():
    imported = set(run_python("import sys, fyolo, fyolo.cli; print(*sys.modules)").split())
    assert not imported & {"numpy", "llvmlite", "pydantic", "fyolo.api", "importlib.metadata"}


def test_val_returns_what_the_command_prints(model, capfd):
    result = fyolo.val(model, "data", out="out")
    assert capfd.readouterr() == ("", "")
    assert [result.to_dict()] == run_cli("val", "-m", model, "-d", "data", "--json").records
    assert repr(result).startswith("<ValResult on 4 images of val: map50=")
    saved = json.loads(Path("out/scores.json").read_text())
    assert saved["map"] == result.map and "split" not in saved
    assert len(fyolo.val(load_model(model), Path("data"), "train").samples) == 12


def test_val_lists_unreadable_images(model):
    first, *others = sorted(Path("data/images/val").iterdir())
    first.write_bytes(first.read_bytes()[:100])
    [message] = fyolo.val(model, "data").left_out
    assert first.name in message
    for path in others:
        path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(DataError, match=f"(?s)nothing to score.*{first.name}"):
        fyolo.val(model, "data")
    assert first.name in run_cli("val", "-m", model, "-d", "data").stderr


def test_quantize_returns_the_scores_of_the_saved_model(model, capfd):
    result = fyolo.quantize(model, "data", "q.safetensors", images=5)
    assert capfd.readouterr() == ("", "")
    assert (result.image_count, result.split, result.left_out, result.unscored_reason) == (5, "val", [], None)
    assert result.int8.map50 == fyolo.val(result.path, "data").map50
    assert result.fp32.map50 == fyolo.val(result.path, "data", precision="fp32").map50
    assert "int8" in fyolo.load(result.path).engine.detail


def test_quantize_without_labels_reports_why_it_is_unscored(model):
    Path("data/images/train").rename("unlabeled")
    Path("unlabeled/corrupt.jpg").write_text("text")
    result = fyolo.quantize(open_model(model), "unlabeled", "q.safetensors")
    assert (result.fp32, result.int8, result.image_count) == (None, None, 12)
    assert "no labels" in result.unscored_reason and "corrupt.jpg" in result.left_out[0]


def test_quantize_names_the_images_if_none_is_readable(model):
    Path("corrupt").mkdir()
    Path("corrupt/a.jpg").write_text("text")
    with pytest.raises(ImageError, match=r"a\.jpg"):
        fyolo.quantize(model, "corrupt", "q.safetensors")


@pytest.mark.parametrize(
    ("format", "path"), [("onnx", "m.onnx"), ("tflite", "m.tflite"), ("c", "m-c"), ("web", "m.web")]
)
def test_export_with_default_settings(model, capfd, format, path):
    result = fyolo.export(model, format)
    stdout, stderr = capfd.readouterr()
    assert not stdout and all("XNNPACK" in line for line in stderr.splitlines())  # LiteRT's own log has no switch
    assert (result.path, result.precision, result.imgsz) == (Path(path), "fp32", (24, 32))
    assert result.path.exists() and result.verified == ("Not checked" not in result.verdict)


def test_export_of_a_model_object_without_a_compiler_is_unverified(model, monkeypatch):
    monkeypatch.setenv("PATH", "")
    result = fyolo.export(load_model(model), "c", prefix="ball")
    assert not result.verified and Path("model-c/ball.h").is_file()


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("val", {}, "data is required"),
        ("val", {"data": "data", "conf": 25}, "from 0 to 1"),
        ("quantize", {"data": "data", "out": "q.safetensors", "images": 0}, "at least 1"),
        ("export", {"format": "coreml"}, "one of onnx, tflite"),
        ("export", {"precision": "fp16"}, "fp16"),
        ("export", {"conf": 0.5}, "--nms"),
    ],
)
def test_invalid_arguments_raise_option_error(model, name, arguments, message):
    with pytest.raises(OptionError, match=message):
        getattr(fyolo, name)(model, **arguments)


@pytest.mark.parametrize("page", ["detect", "export", "data", "int8"])
def test_documented_examples_run_as_written(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory in "photos", "images", "pets/images/train", "pets/images/val":
        Path(directory).mkdir(parents=True)
        Image.fromarray(skimage.data.astronaut()).save(f"{directory}/a.jpg")
    shutil.copy("photos/a.jpg", "photo.jpg")
    for split in "train", "val":
        Path(f"pets/labels/{split}").mkdir(parents=True)
        Path(f"pets/labels/{split}/a.txt").write_text("0 0.36 0.52 0.68 0.96\n")
    Path("pets/data.yaml").write_text("train: images/train\nval: images/val\nnames: [person]\n")
    save_model(open_model("m3-fast"), "best.safetensors")
    examples = re.findall(r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text(), re.S)
    assert examples
    for example in examples:
        exec(example, {})
