"""The CLI as a separate process."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version

import pytest
from PIL import Image

from fyolo.model.file import save_model
from tests.cli.runner import run_cli
from tests.random_models import make_random_model

FYOLO = [sys.executable, "-m", "fyolo"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


@pytest.fixture(scope="module")
def make_predict_command(tmp_path_factory):
    """A function that returns a command line that processes one image `count` times."""
    directory = tmp_path_factory.mktemp("predict")
    save_model(make_random_model(0, steps=0), directory / "model.safetensors")
    Image.new("RGB", (64, 48)).save(directory / "a.jpg")
    return lambda count: [*FYOLO, "predict", *[directory / "a.jpg"] * count, "--model", directory / "model.safetensors"]


def test_version():
    assert run_cli("--version") == (0, f"fyolo {version('faster-yolo-lite')}\n", "")


@pytest.mark.parametrize("before", [["predict"], ["bench", "extra"], []])
@pytest.mark.parametrize("dashes", ["--", ""])
def test_a_usage_error_escapes_the_argument(before, dashes):
    result = run_cli(*before, f"{dashes}[/bold]\x1b]0;title\a")
    assert result.exit_code and not result.stdout
    assert "[/bold]" in result.stderr and "\x1b" not in result.stderr


def test_predict_imports_nothing_that_it_does_not_need(make_predict_command):
    process = subprocess.run(
        make_predict_command(1), env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}, check=True, **PIPES
    )
    imported = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"torch", "onnx", "onnxruntime", "openvino", "cv2", "matplotlib", "yaml", "rich"}


@pytest.mark.parametrize(
    ("stop", "code"),
    [(lambda process: process.stdout.close(), 1), (lambda process: process.send_signal(signal.SIGINT), 130)],
    ids=["closed pipe", "Ctrl-C"],
)
def test_interruption_prints_no_error(make_predict_command, stop, code):
    # A shell's background job, as a test run may be, starts with Ctrl-C ignored.
    restore_sigint = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(
        [*make_predict_command(2000), "--json"], **restore_sigint, **PIPES
    ) as process:  # overflows the pipe
        assert json.loads(process.stdout.readline())["width"] == 64
        stop(process)
        _, errors = process.communicate()
    assert (process.returncode, errors) == (code, "")


def test_the_progress_bar_does_not_redirect_piped_stdout(make_predict_command):
    master, slave = pty.openpty()
    command, environment = [*make_predict_command(3), "--json", "--max-det", "1"], os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=slave, env=environment) as process:
        os.close(slave)
        output = b""
        with os.fdopen(master, "rb", buffering=0) as file, suppress(OSError):  # Linux reports a closed pty as EIO
            while chunk := file.read(4096):
                output += chunk
        assert [json.loads(line)["width"] for line in process.stdout] == [64] * 3
    assert b"Detecting" in output and b"width" not in output
