"""Darknet import: a .cfg file for the graph and a .weights file for its parameters.

A .weights file is a header, then every convolution's float32 values without delimiters.
"""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from fyolo.errors import ModelError
from fyolo.model.darknet.cfg import read_cfg
from fyolo.model.darknet.layers import build_model
from fyolo.model.model import Model

# Three int32 for the version, then a count of images. That has 8 bytes from version 0.2 on, except that 32-bit
# builds always wrote 4, so only the file's size identifies the header.
HEADER_BYTES = (16, 20)


def read_darknet(cfg: Path, weights: Path | None = None) -> Model:
    """`weights` defaults to the .weights file next to `cfg`. If that does not exist, the model has no weights."""
    model = build_model(read_cfg(cfg))
    default_weights = cfg.with_suffix(".weights")
    if weights is None and not default_weights.exists():
        return model
    return load_darknet_weights(model, weights or default_weights, cfg)


def _check_header(path: Path, header_bytes: int) -> None:
    """Reject a file that is 4 bytes short or long: its size suggests the other header, which shifts every value."""
    major, minor, _, _, next_word = np.fromfile(path, "<i4", 5).tolist()
    # The high word of an 8-byte count is 0, which a trained bias is not. PyTorch converters write it with version 0.0.
    has_long_count = next_word == 0 and (major * 10 + minor >= 2 or (major, minor, header_bytes) == (0, 0, 20))
    declared_bytes = HEADER_BYTES[has_long_count]
    if header_bytes != declared_bytes:
        difference = "is 4 bytes too short" if header_bytes < declared_bytes else "has 4 extra bytes"
        raise ModelError(f"{path}: {difference} for its cfg and its version {major}.{minor}. Copy the weights again.")


def load_darknet_weights(model: Model, path: Path, cfg: Path) -> Model:
    counts = [math.prod(shape) for shape in model.weight_layout.values()]
    expected_bytes = 4 * sum(counts)
    try:
        size = path.stat().st_size
        if size - expected_bytes not in HEADER_BYTES:
            raise ModelError(
                f"{path}: has {size:,} bytes, but {cfg} needs {expected_bytes + HEADER_BYTES[0]:,} or "
                f"{expected_bytes + HEADER_BYTES[1]:,}. "
                "Use the cfg that these weights were trained with, or copy them again."
            )
        _check_header(path, size - expected_bytes)
        values = np.fromfile(path, "<f4", offset=size - expected_bytes)
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}. Check the path.") from error
    parts = zip(model.weight_layout.items(), np.split(values, np.cumsum(counts)[:-1]), strict=True)
    try:
        return replace(model, weights={name: part.reshape(shape) for (name, shape), part in parts})
    except ModelError as error:
        raise ModelError(f"{path}: {error}. Use an earlier copy of the weights.") from None
