"""Baseline runtimes. Each is a module whose `build_runners` yields every configuration that might be its fastest."""

from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

from benchmarks.suite.baselines.variant import Variant
from fyolo.model.model import Model

BASELINES = {"openvino": "OpenVINO", "onnxruntime": "ONNX Runtime", "litert": "LiteRT", "ncnn": "ncnn"}


def build_variants(
    baseline: str, model: Model, precisions: tuple[str, ...], cache_directory: Path
) -> Iterator[Variant]:
    """Yield the variants of `baseline` at `precisions`. `cache_directory` stores files that are slow to build."""
    module = import_module(f"{__name__}.{baseline}")
    for precision in (name for name in precisions if name in module.PRECISIONS):
        for settings, runner in module.build_runners(model, precision, cache_directory):
            yield Variant(BASELINES[baseline], precision, settings, runner)
