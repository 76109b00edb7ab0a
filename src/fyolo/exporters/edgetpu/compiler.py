"""Run Coral's Edge TPU compiler."""

import shutil
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from fyolo.errors import OutputError
from fyolo.interchange.tflite.flatbuffer import EDGE_TPU_OPERATOR, get_operator_name, pack_model, schema

COMPILER = "edgetpu_compiler"
_TIMEOUT_SECONDS = 600  # the compiler's own timeout is 180 seconds


class CompileResult(NamedTuple):
    tflite: bytes
    on_cpu: Counter[str]  # the operations that it did not map to the Edge TPU


def compile_for_edge_tpu(tflite: bytes, metadata: dict[str, str]) -> CompileResult | None:
    """Compile `tflite` and restore `metadata`, which the compiler drops. Return None if it is not installed."""
    if (compiler := shutil.which(COMPILER)) is None:
        return None
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "model.tflite").write_bytes(tflite)
        output, compiled_path = (
            _run_compiler(Path(compiler).absolute(), directory),
            Path(directory, "model_edgetpu.tflite"),
        )
        try:
            file = schema.ModelT.InitFromPackedBuf(compiled_path.read_bytes())
            op_counts = Counter(get_operator_name(file, operator) for operator in file.subgraphs[0].operators)
            has_same_interface = _get_interface(file) == _get_interface(schema.ModelT.InitFromPackedBuf(tflite))
        except Exception as error:  # the parser has no exception type of its own
            raise _make_error("wrote no readable file", output) from error
    if not op_counts.pop(EDGE_TPU_OPERATOR, 0):
        raise _make_error("left every operation to the CPU", output)
    if not has_same_interface:
        raise _make_error("changed the input or the outputs", output)
    return CompileResult(pack_model(file, metadata), op_counts)


def _run_compiler(compiler: Path, directory: str) -> str:
    try:
        process = subprocess.run(
            [compiler, "-s", "model.tflite"], cwd=directory, input=b"", capture_output=True, timeout=_TIMEOUT_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise _make_error("failed to start or timed out", str(error)) from error
    output = (process.stdout + process.stderr).decode(errors="replace").strip()[-2000:]
    if process.returncode:
        raise _make_error(f"exited with {process.returncode}", output)
    return output


def _get_interface(file: Any) -> list[tuple[bytes, int, list[int]]]:
    graph = file.subgraphs[0]
    tensors = [graph.tensors[index] for index in (*graph.inputs, *graph.outputs)]
    return [(tensor.name, tensor.type, list(tensor.shape)) for tensor in tensors]


def _make_error(reason: str, output: str) -> OutputError:
    hint = "Large tensors are a common cause: try a smaller --imgsz, and version 16 of the compiler."
    return OutputError(f"{COMPILER} {reason}, and nothing was written:\n{output}\n{hint}")
