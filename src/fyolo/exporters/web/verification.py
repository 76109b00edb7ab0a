"""Verify a web export by running it in Node."""

import json
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fyolo.compiler.layers import Precision
from fyolo.errors import OutputError
from fyolo.exporters import verification
from fyolo.model.model import Model, Pixels
from fyolo.runtime.detector import DEFAULT_IOU, DEFAULT_MAX_DET

MIN_NODE_VERSION = 26


def find_node() -> str | None:
    """Return the path of Node, or None if it is missing or older than `MIN_NODE_VERSION`."""
    if (node := shutil.which("node")) is None:
        return None
    version = re.match(rb"v(\d+)", subprocess.run([node, "--version"], capture_output=True).stdout)
    return node if version and int(version[1]) >= MIN_NODE_VERSION else None


def verify_in_node(node: str, files: Mapping[str, bytes], model: Model, precision: Precision) -> None:
    expected = verification.make_probe(model, precision)
    conf = expected.low_conf
    for boxes in _detect_in_node(
        node, files, expected.pixels, {"conf": conf, "iou": DEFAULT_IOU, "maxDet": DEFAULT_MAX_DET}
    ):
        rows = np.array([[*box["xyxy"], box["confidence"], box["classId"]] for box in boxes], float).reshape(-1, 6)
        verification.check_boxes(rows / (*model.imgsz[::-1] * 2, 1, 1), expected, conf, DEFAULT_IOU, DEFAULT_MAX_DET)


def _detect_in_node(node: str, files: Mapping[str, bytes], pixels: Pixels, options: Mapping[str, float]) -> Any:
    """Return the boxes of each build that `node` can run."""
    height, width, channels = pixels.shape
    request = {"frame": {"height": height, "width": width, "format": "rgb" if channels == 3 else "grey"}, **options}
    with tempfile.TemporaryDirectory() as directory:
        for name, content in {**files, "pixels": pixels.tobytes()}.items():
            Path(directory, name).write_bytes(content)
        script = shutil.copy(Path(__file__).with_name("check.mjs"), directory)
        process = subprocess.run([node, script, json.dumps(request)], capture_output=True)
    if process.returncode:
        stderr = process.stderr.decode(errors="replace").strip()
        raise OutputError(f"The export does not run in Node. Nothing was written. Please report this.\n{stderr}")
    return json.loads(process.stdout)
