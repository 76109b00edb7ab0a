"""ncnn, at each precision that it has options for."""

from pathlib import Path

import ncnn
import numpy as np

from benchmarks.suite.baselines.ncnn_converter import write_ncnn
from benchmarks.suite.baselines.variant import Runner, Runners
from fyolo.model.model import Floats, Model

PRECISIONS = ("fp32", "bf16", "fp16", "int8")


def build_runners(model: Model, precision: str, cache_directory: Path) -> Runners:
    files = cache_directory / "ncnn.param", cache_directory / "ncnn.bin"
    write_ncnn(model, precision == "int8", *files)
    yield "f32 CHW", _create_runner(model, precision, files, winograd=True)
    if any(conv.window.size == 3 and conv.window.stride == conv.groups == 1 for _, conv in model.iter_convs()):
        yield "f32 CHW, no Winograd", _create_runner(model, precision, files, winograd=False)


def _create_runner(model: Model, precision: str, files: tuple[Path, Path], winograd: bool) -> Runner:
    net = ncnn.Net()
    net.opt.num_threads, net.opt.use_vulkan_compute, net.opt.use_winograd_convolution = 1, False, winograd
    net.opt.use_bf16_storage = net.opt.use_bf16_packed = precision == "bf16"
    net.opt.use_fp16_storage = net.opt.use_fp16_packed = net.opt.use_fp16_arithmetic = precision == "fp16"
    if net.load_param(str(files[0])) or net.load_model(str(files[1])):
        raise RuntimeError(f"ncnn cannot load {files[0]}")
    pixels, image = np.zeros(model.shapes[0], np.uint8), ncnn.Mat()
    (source,), outputs = net.input_indexes(), net.output_indexes()
    heads = [ncnn.Mat() for _ in outputs]

    def run_network() -> None:
        extractor = net.create_extractor()
        extractor.input(source, image)
        for output, head in zip(outputs, heads, strict=True):
            extractor.extract(output, head)

    def forward() -> list[Floats]:
        nonlocal image
        image = ncnn.Mat.from_pixels(pixels, ncnn.Mat.PixelType.PIXEL_RGB, *model.imgsz[::-1])
        run_network()
        return [head.numpy().transpose(1, 2, 0) for head in heads]

    return Runner(pixels, forward, run_network)
