"""Convert a model to ncnn's .param and .bin files, with the fusions that ncnnoptimize and ncnn2int8 apply.

Layer parameters have numeric keys. The input image is in [0, 255], and only convolutions may read it.
"""

from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from fyolo.interchange.common import get_float_conv
from fyolo.model.activations import LEAKY_SLOPE
from fyolo.model.int8 import LEVELS, Int8Model
from fyolo.model.model import Model
from fyolo.model.ops import Add, Concat, Conv, MaxPool, Slice, Upsample

_MAGIC = 7767517
_FLOAT_TAG, _INT8_TAG = bytes(4), (0x000D4B38).to_bytes(4, "little")
_ACTIVATION_PARAMETERS = {
    "linear": "9=0",
    "relu": "9=1",
    "leaky": f"9=2 -23310=1,{LEAKY_SLOPE}",
    "relu6": "9=3 -23310=2,0.0,6.0",
    "logistic": "9=4",
}


def write_ncnn(model: Model, int8: bool, param_path: Path, weights_path: Path) -> None:
    layers, data = [], []
    copies: dict[int, list[str]] = {}  # a blob has one consumer, so a Split layer makes a copy for each
    for index in model.graph.live_indices:
        node = model.graph[index]
        if isinstance(node, Conv):
            layer, tensors = _convert_conv(model, index, node, int8)
            data += tensors
        else:
            layer = _convert_weightless_op(model, index)
        layers.append((*layer, [copies[source].pop() for source in node.operands], [str(index)]))
        if isinstance(node, Add) and node.activation == "relu":
            layers[-1][3][0] = f"{index}.sum"
            layers.append(("ReLU", "", [f"{index}.sum"], [str(index)]))
        copies[index] = [str(index)]
        if len(model.graph.consumers[index]) > 1:
            copies[index] = [f"{index}.{copy}" for copy in range(len(model.graph.consumers[index]))]
            layers.append(("Split", "", [str(index)], copies[index].copy()))
    lines = [
        " ".join([kind, f"layer{layer_index}", str(len(inputs)), str(len(outputs)), *inputs, *outputs, parameters])
        for layer_index, (kind, parameters, inputs, outputs) in enumerate(layers)
    ]
    param_path.write_text(
        "\n".join([str(_MAGIC), f"{len(layers)} {sum(len(layer[3]) for layer in layers)}", *lines, ""])
    )
    weights_path.write_bytes(b"".join(data))


def _convert_weightless_op(model: Model, index: int) -> tuple[str, str]:
    height, width, channels = model.shapes[index]
    match node := model.graph[index]:
        case _ if index == 0:
            return "Input", f"0={width} 1={height} 2={channels}"
        case MaxPool(window=window):
            padding = f"3={window.pad_begin} 13={window.pad_begin} 14={window.pad_end} 15={window.pad_end}"
            return "Pooling", f"0=0 1={window.size} 2={window.stride} {padding} 5=1"
        case Add(activation="linear" | "relu"):
            return "BinaryOp", "0=0"
        case Concat():
            return "Concat", "0=0"
        case Slice():
            return "Crop", f"-23309=1,{node.start} -23310=1,{node.stop} -23311=1,0"
        case Upsample() if height % node.factor == width % node.factor == 0:
            return "Interp", f"0=1 1={node.factor:.1f} 2={node.factor:.1f}"
    raise NotImplementedError(f"The ncnn converter does not support {node}")


def _convert_conv(model: Model, index: int, node: Conv, int8: bool) -> tuple[tuple[str, str], list[bytes]]:
    (weight, bias), window = get_float_conv(model, index, LEVELS), node.window
    kind, groups = ("Convolution", "") if node.groups == 1 else ("ConvolutionDepthWise", f" 7={node.groups}")
    padding = f"4={window.pad_begin} 14={window.pad_begin} 15={window.pad_end} 16={window.pad_end}"
    parameters = f"0={node.channels} 1={window.size} 3={window.stride} {padding}"
    parameters += f" 5=1 6={weight.size}{groups} {_ACTIVATION_PARAMETERS[node.activation]}"
    if not int8:
        return (kind, parameters), [_FLOAT_TAG, _serialize_floats(weight), _serialize_floats(bias)]
    rows = weight.reshape(node.channels if node.groups == 1 else node.groups, -1)  # a scale for each filter or group
    weight_inverse_scales = 127 / abs(rows).max(1).clip(1e-12)
    quantized_weight = np.rint(rows * weight_inverse_scales[:, None]).astype(np.int8).tobytes()
    consumers = [model.graph[consumer] for consumer in model.graph.consumers[index]]
    stays_int8 = bool(consumers) and all(isinstance(consumer, Conv) for consumer in consumers)
    tensor_inverse_scales = [
        _get_inverse_scale(model, tensor) for tensor in (node.inputs[0], *([index] if stays_int8 else []))
    ]
    data = [
        _INT8_TAG,
        quantized_weight,
        bytes(-len(quantized_weight) % 4),
        _serialize_floats(bias),
        _serialize_floats(weight_inverse_scales),
        _serialize_floats(tensor_inverse_scales),
    ]
    return (kind, f"{parameters} 8={101 if stays_int8 else 1}"), data


def _get_inverse_scale(model: Model, index: int) -> float:
    """Return the inverse scale of tensor `index`, for ncnn's symmetric quantization."""
    quant_params = Int8Model(model).quant_params[index]
    return 127 / (max(quant_params.zero_point, LEVELS - quant_params.zero_point) * (quant_params.scale if index else 1))


def _serialize_floats(values: ArrayLike) -> bytes:
    return np.asarray(values, "<f4").tobytes()
