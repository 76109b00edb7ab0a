"""Coral's requirements, from https://coral.ai/docs/edgetpu/models-intro/, for the ops that the converter emits."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from fyolo.errors import ModelError
from fyolo.interchange.tflite.flatbuffer import get_operator_name, schema

RELU_HINT = (
    "The Faster YOLO-LITE paper replaced it with ReLU: train with `--arch yolo-lite --activation relu`, "
    "with `activation=relu` in a cfg, or with an architecture such as m1, which has no LeakyReLU."
)
_SUPPORTED_OPS = {
    *("ADD", "CONCATENATION", "CONV_2D", "DEPTHWISE_CONV_2D", "LOGISTIC", "MAX_POOL_2D"),
    *("MEAN", "MUL", "PAD", "QUANTIZE", "RESHAPE", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "SLICE"),
    "SPACE_TO_DEPTH",
}
_8_BIT_TYPES = schema.TensorType.INT8, schema.TensorType.UINT8
_MAX_DIMENSIONS = 3


def check_operations(tflite: bytes) -> None:
    """Raise `ModelError` if an op violates a requirement: it and all later ops would run on the CPU."""
    file = schema.ModelT.InitFromPackedBuf(tflite)
    violations = Counter(
        f"{get_operator_name(file, operator)} {violation}"
        for operator in file.subgraphs[0].operators
        for violation in _iter_violations(file, operator)
    )
    if violations:
        lines = "".join(f"\n  {count} x {violation}" for violation, count in violations.items())
        raise ModelError(f"The Edge TPU cannot run this model, so nothing was written:{lines}")


def _iter_violations(file: Any, operator: Any) -> Iterator[str]:
    name, options = get_operator_name(file, operator), operator.builtinOptions
    tensors = [file.subgraphs[0].tensors[index] for index in (*operator.inputs, *operator.outputs)]
    constants = [file.buffers[tensor.buffer].data for tensor in tensors]
    variables = [tensor for tensor, data in zip(tensors, constants, strict=True) if data is None]
    if name not in _SUPPORTED_OPS:
        yield f"is not on Coral's list. {RELU_HINT if name == 'LEAKY_RELU' else 'Choose --format tflite.'}"
    if any(tensor.type not in _8_BIT_TYPES for tensor in variables):
        yield "has a tensor of more than 8 bits."
    if any(size > 1 for tensor in variables for size in tensor.shape[:-_MAX_DIMENSIONS]):
        yield "has a tensor of more than three dimensions."
    if name in ("CONV_2D", "DEPTHWISE_CONV_2D"):
        if any(data is None for data in constants[1:-1]):
            yield "has weights that are not constant."
        if options.dilationHFactor != options.dilationWFactor:
            yield "has two different dilations."
    if name == "CONV_2D" and tensors[0].shape[-1] != tensors[1].shape[-1]:
        yield "has groups, which Coral's compiler cannot read. Train with plain or depthwise convolutions."
    if name in ("CONCATENATION", "MAX_POOL_2D") and options.fusedActivationFunction:
        yield "has a fused activation."
    if name == "CONCATENATION" and any(data is not None and (data.any() or len(tensors) > 3) for data in constants):
        yield "has a constant input that is not zero padding."
    if name == "PAD" and constants[1].view("<i4")[:2].any():
        yield "pads the batch."
