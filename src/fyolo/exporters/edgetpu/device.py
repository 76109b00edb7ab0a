"""Run a compiled file in a subprocess, because a libedgetpu that was built for another LiteRT version can crash."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from fyolo.model.model import Floats, Pixels
from fyolo.runtime.engines.litert import create_session

_TIMEOUT_SECONDS = 120


def run_on_device(tflite: bytes, pixels: Pixels) -> list[Floats] | None:
    """Return the heads for `pixels`, or None if no Edge TPU can run `tflite`."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "model.tflite").write_bytes(tflite)
        np.save(Path(directory, "pixels.npy"), pixels)
        command = [sys.executable, "-c", f"from {__name__} import run_worker; run_worker()"]
        try:
            subprocess.run(command, cwd=directory, input=b"", capture_output=True, timeout=_TIMEOUT_SECONDS, check=True)
        except OSError, subprocess.SubprocessError:
            return None
        with np.load(Path(directory, "heads.npz")) as heads:
            return list(heads.values())


def run_worker() -> None:
    np.savez("heads.npz", *create_session(Path("model.tflite").read_bytes()).run(np.load("pixels.npy")))
