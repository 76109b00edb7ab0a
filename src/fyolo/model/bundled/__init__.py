"""The models that come with fyolo: one set of weights, at two input sizes."""

from pathlib import Path

WEIGHTS = Path(__file__).with_name("m3.safetensors")
SIZES = {"m3-fast": (256, 256), "m3-accurate": (352, 352)}
DEFAULT = "m3-fast"
