"""OpenVINO, on fyolo's ONNX files and on the output of its own quantizer, NNCF."""

import logging
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.suite.baselines.variant import Runner, Runners, make_onnx_runner
from benchmarks.suite.cases import IMAGE_FILES, resize_image
from fyolo.cli.console import log_message
from fyolo.imaging.image_io import read_image
from fyolo.interchange.onnx import build_engine_onnx, build_portable_onnx
from fyolo.model.model import Model, Pixels
from fyolo.parallel import ordered_map
from fyolo.runtime.engines.openvino import convert_model, get_config, has_bfloat16, openvino

_IS_ISA_LIMITED = "ONEDNN_MAX_CPU_ISA" in os.environ  # OpenVINO then still lists bfloat16, but cannot compile it
PRECISIONS = ("fp32", "int8", "nncf", *(["bf16"] if has_bfloat16() and not _IS_ISA_LIMITED else []))

_CORE = openvino.Core()


def build_runners(model: Model, precision: str, cache_directory: Path) -> Runners:
    if precision in ("fp32", "bf16"):  # a uint8 input would only add a conversion
        layouts = {"f32 NHWC": convert_model(model, precision), "f32 NCHW": build_portable_onnx(model, "raw")}
        configurations: dict[str, tuple[bytes | Path, bool]] = {
            layout: (onnx, precision == "bf16") for layout, onnx in layouts.items()
        }
    else:
        source = (
            _quantize_model(model, cache_directory / "nncf.xml")
            if precision == "nncf"
            else convert_model(model, precision)
        )
        configurations = {"u8 NHWC": (source, False)}
        if "bf16" in PRECISIONS:
            configurations["u8 NHWC, the rest in bf16"] = source, True
    networks = ordered_map(lambda each: _compile_if_supported(*each), configurations.values())
    return ((name, _create_runner(each)) for name, each in zip(configurations, networks, strict=True) if each)


def _compile_if_supported(source: bytes | Path, bfloat16: bool) -> Any:
    """Return None if OpenVINO cannot generate code for the instruction set that it is limited to."""
    try:
        return compile_network(_CORE.read_model(source), bfloat16)
    except RuntimeError as error:
        if not _IS_ISA_LIMITED:
            raise
        log_message(f"Excluded an OpenVINO configuration that does not compile: {str(error).strip().splitlines()[-1]}")
        return None


def compile_network(network: Any, bfloat16: bool) -> Any:
    return _CORE.compile_model(network, "CPU", get_config(bfloat16=bfloat16))


def _create_runner(network: Any) -> Runner:
    """Call this on one thread: OpenVINO deadlocks if two threads are the first to read a `Tensor.data`."""
    request = network.create_infer_request()
    infer = partial(super(openvino.InferRequest, request).infer, {}, True, False)  # the binding, without its wrapper
    return make_onnx_runner(request.get_input_tensor().data, [tensor.data for tensor in request.output_tensors], infer)


def _quantize_model(model: Model, path: Path) -> Path:
    if not path.exists():
        images = [resize_image(read_image(file), model.imgsz) for file in IMAGE_FILES]
        quantize_with_nncf(_CORE.read_model(build_engine_onnx(model)), images, "performance", path)
    return path


def quantize_with_nncf(network: Any, images: Sequence[Pixels], preset: str, path: Path) -> None:
    import nncf  # the telemetry package is already blocked, by the engine's import of OpenVINO

    nncf.set_log_level(logging.ERROR)
    dataset = nncf.Dataset([image[None] for image in images])
    with redirect_stdout(sys.stderr):  # its progress bars
        quantized = nncf.quantize(network, dataset, preset=nncf.QuantizationPreset(preset), subset_size=len(images))
    openvino.save_model(quantized, path, compress_to_fp16=False)
