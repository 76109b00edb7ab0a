"""Mocks of Coral's compiler and device. The compiler wraps a file in the custom operator, and the device unwraps it."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

from fyolo.interchange.tflite.flatbuffer import pack_model, schema
from fyolo.runtime.engines import litert

DELEGATE = object()


def make_compiled_model(source, fault=""):
    """As in Coral's published files: one operator, the same input and outputs, and no metadata."""
    file = schema.ModelT.InitFromPackedBuf(source)
    graph, cpu_ops = file.subgraphs[0], file.subgraphs[0].operators[-1:] if fault == "partial" else []
    file.operatorCodes.append(schema.OperatorCodeT(schema.BuiltinOperator.CUSTOM, "edgetpu-custom-op"))
    custom_op = schema.OperatorT(len(file.operatorCodes) - 1, graph.inputs, graph.outputs)
    custom_op.customOptions = list(source)
    graph.operators = graph.operators if fault == "unmapped" else [custom_op, *cpu_ops]
    graph.outputs = graph.outputs[::-1] if fault == "reordered" else graph.outputs
    return pack_model(file, {})


def run_mock_compiler(fault):
    *options, source = sys.argv[1:]
    assert options == ["-s"]
    if fault == "aborts":
        sys.exit("Internal compiler error. Aborting!")
    if fault != "silent":
        content = make_compiled_model(Path(source).read_bytes(), fault)
        Path(f"{Path(source).stem}_edgetpu.tflite").write_bytes(content[:100] if fault == "cut" else content)


def install_mock_device(state, set_attribute=setattr):
    """`state` is works, wrong, absent, mismatched or crashes."""
    real = litert.Interpreter

    def load_delegate(library):
        if state == "crashes":
            os._exit(139)
        if state == "absent":
            raise ValueError(f"Failed to load delegate from {library}")
        return DELEGATE

    def create_interpreter(model_content, experimental_delegates=(), **options):
        if DELEGATE in experimental_delegates:
            if state == "mismatched":
                raise RuntimeError("Unsupported data type in custom op handler")
            (operator, *_) = schema.ModelT.InitFromPackedBuf(model_content).subgraphs[0].operators
            file = schema.ModelT.InitFromPackedBuf(bytes(operator.customOptions))
            if state == "wrong":
                graph = file.subgraphs[0]
                weights = file.buffers[graph.tensors[graph.operators[-1].inputs[1]].buffer]
                weights.data = ~weights.data
            model_content = pack_model(file, {})
        return real(model_content=model_content, **options)

    set_attribute(litert, "ctypes", SimpleNamespace(CDLL=str))
    set_attribute(litert, "load_delegate", load_delegate)
    set_attribute(litert, "Interpreter", create_interpreter)
