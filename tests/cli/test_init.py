import pytest

from fyolo.model.file import load_model, save_model
from tests.cli.runner import run_cli
from tests.random_models import make_random_model


def test_writes_the_requested_architecture(tmp_path):
    out = tmp_path / "m.safetensors"
    assert (
        run_cli("init", "--arch", "m2", "--cm", 0.5, "--dw", 4, "--imgsz", 224, "--classes", 4, "--out", out).exit_code
        == 0
    )
    assert run_cli("info", "--model", out, "--json").records[0]["macs"] == 77_493_696
    assert (
        run_cli("init", "--arch", "yolo-lite", "--grey", "--imgsz", "96x160", "--names", "a,b", "--out", out).exit_code
        == 0
    )
    assert (load_model(out).shapes[0], load_model(out).names) == ((96, 160, 1), ("a", "b"))


def test_initializes_a_cfg_with_another_class_count(shared, tmp_path):
    out = tmp_path / "m.safetensors"
    assert (
        run_cli("init", "--model", shared / "models/darknet/yolov4-tiny.cfg", "--classes", 2, "--out", out).exit_code
        == 0
    )
    assert load_model(out).class_count == 2
    assert load_model(out).weights["1.weight"].any()


def test_never_replaces_a_trained_model(tmp_path):
    save_model(make_random_model(0), out := tmp_path / "best.safetensors")
    before = out.read_bytes()
    assert "would be lost" in run_cli("init", "--classes", 1, "--out", out).stderr
    assert out.read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "--classes"),
        (["--classes", 3, "--names", "a,b"], "2 names"),
        (["--classes", 1, "--out", "m.pt"], ".safetensors"),
    ],
)
def test_invalid_options_are_rejected(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    result = run_cli("init", "--out", "m.safetensors", *arguments)
    assert (result.exit_code, message in result.stderr, list(tmp_path.iterdir())) == (1, True, [])


@pytest.mark.parametrize(
    "command", [("init", "--model", "m3-fast"), ("study", "--time-only", "--arch", "m3-fast")], ids=["init", "study"]
)
def test_a_huge_class_count_is_rejected_before_allocating(command, tmp_path):
    result = run_cli(*command, "--classes", 10**12, "--out", tmp_path / "m.safetensors")
    assert result.exit_code == 1 and "classes is 1,000,000,000,000; the limit is" in result.stderr
