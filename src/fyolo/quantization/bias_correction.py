"""Bias correction: rounding and clipping shift a channel's mean, and the next convolution's bias can cancel that."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fyolo.model.int8 import Int8Model
from fyolo.model.int8_reference import build_operation
from fyolo.model.math_ops import Array
from fyolo.model.model import Floats, Model, Pixels
from fyolo.model.ops import Conv


def apply_bias_correction(model: Model, images: Sequence[Pixels], fp32_means: Mapping[int, Floats]) -> Model:
    """Return `model` with corrections that give each INT8 convolution's accumulators their fp32 mean on `images`.

    `fp32_means` has each tensor's mean on them, times its channel scales. The INT8 reference runs one node at a time
    on all the images, so that each correction covers the error that remains after the earlier ones.
    """
    assert model.calibration is not None
    graph, calibration = model.graph, dict(model.calibration)
    corrected = replace(model, calibration=calibration)
    int8 = Int8Model(corrected)
    batches: dict[int, Sequence[Array]] = {}
    for index in graph.live_indices:
        node = graph[index]
        operand_batches = [batches[operand] for operand in node.operands] or [images]
        if isinstance(node, Conv) and int8.is_quantized(index):
            fp32_mean = fp32_means[node.inputs[0]]
            step = int8.get_input_params(index).scale
            int8_mean = sum(operand_batches[0], np.zeros(fp32_mean.shape)) * (step / len(images))
            calibration[f"{index}.correction"] = _compute_correction(int8, index, fp32_mean, int8_mean)
        if graph.consumers[index]:
            run_node, dtype = build_operation(int8, index), np.float32 if index in int8.unrounded else np.int16
            batches[index] = [
                run_node([x.astype(np.float32) for x in operands]).astype(dtype)
                for operands in zip(*operand_batches, strict=True)
            ]
        batches = {source: batch for source, batch in batches.items() if max(graph.consumers[source]) > index}
    return corrected


def apply_weight_bias_correction(model: Model, fp32_means: Mapping[int, Floats]) -> Model:
    """Like `apply_bias_correction`, but for the rounding of the weights only.

    This is for letterboxed images. All pixels of their padding have the same rounding error, which later layers can
    amplify until it dominates the mean. Canceling that would shift the image's content instead.
    """
    assert model.calibration is not None
    int8, calibration = Int8Model(model), dict(model.calibration)
    for index, conv in model.iter_convs():
        if index in fp32_means and int8.is_quantized(index):
            mean = fp32_means[conv.inputs[0]]
            calibration[f"{index}.correction"] = _compute_correction(int8, index, mean, mean)
    return replace(model, calibration=calibration)


def _compute_correction(int8: Int8Model, index: int, fp32_mean: Floats, int8_mean: Array) -> Floats:
    """Return the mean accumulator in fp32 minus that in INT8. Convolution is linear, so the mean inputs suffice."""
    conv, quantized = int8.model.get_conv(index), int8.quantize_conv(index)
    weight, _ = int8.get_float_conv(index)
    errors = (
        conv.apply_weight(fp32_mean, weight) - conv.apply_weight(int8_mean, quantized.weight) * quantized.weight_scale
    )
    return np.asarray(errors.mean((0, 1)), np.float32)
