"""The Edge TPU export: a full-integer TFLite file of operations on Coral's list, compiled where that is possible."""

from pathlib import Path
from typing import NamedTuple

from fyolo.exporters import verification
from fyolo.exporters.edgetpu.compiler import COMPILER, compile_for_edge_tpu
from fyolo.exporters.edgetpu.device import run_on_device
from fyolo.exporters.edgetpu.supported_ops import RELU_HINT, check_operations
from fyolo.files import StrPath, write_bytes
from fyolo.interchange.common import build_metadata
from fyolo.interchange.per_op_quantization import PerOpInt8Model
from fyolo.interchange.tflite import build_portable_tflite
from fyolo.model.model import Model
from fyolo.runtime.engines.litert import Session


class EdgeTpuExportReport(NamedTuple):
    verdict: str
    warnings: list[str]


def export_edgetpu(model: Model, path: StrPath) -> EdgeTpuExportReport:
    verification.check_destination(Path(path), ".tflite")
    int8, warnings = PerOpInt8Model(model, float_heads=False, split="all"), []
    tflite = build_portable_tflite(model, int8, edge_tpu=True)
    check_operations(tflite)
    if int8.split:
        warnings.append(
            f"The Edge TPU has no LeakyReLU, so each convolution before one ({len(int8.split)}) runs twice. "
            + RELU_HINT
        )
    expected = verification.make_probe(model)
    verification.check_integer_heads(Session(tflite).run(expected.pixels), int8, expected)

    if (compiled := compile_for_edge_tpu(tflite, build_metadata(model))) is None:
        warnings.append(f"Not compiled, so it runs on the CPU only. Install {COMPILER}, and export again.")
        verdict = "Checked against Coral's list, and against the model on the CPU"
    elif (heads := run_on_device(compiled.tflite, expected.pixels)) is None:
        verdict = "Checked against the model on the CPU, and then compiled. No Edge TPU here could run the result"
    else:
        verification.check_integer_heads(heads, int8, expected)
        verdict = "Compiled, and checked against the model on the Edge TPU"
    if compiled and compiled.on_cpu:
        cpu_ops = ", ".join(f"{count} x {name}" for name, count in compiled.on_cpu.items())
        warnings.append(f"{COMPILER} left these to the CPU, which is far slower: {cpu_ops}. Try a smaller --imgsz.")
    write_bytes(Path(path), compiled.tflite if compiled else tflite)
    return EdgeTpuExportReport(verdict, warnings)
