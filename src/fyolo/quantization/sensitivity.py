"""Which tensors cause most of the INT8 error."""

from collections.abc import Sequence, Set

import numpy as np

from fyolo.model.int8 import LEVELS, Int8Model
from fyolo.model.model import Floats, Model, Pixels
from fyolo.model.reference import run_node, trace_tensors
from fyolo.quantization.detection_error import measure_error_variance

MIN_ERROR_FRACTION = 0.06  # of the error of rounding every tensor


def find_sensitive_tensors(calibrated: Model, images: Sequence[Pixels]) -> dict[int, float]:
    """Return the fraction of the detection error that each tensor causes, if that is at least `MIN_ERROR_FRACTION`.

    The errors of different tensors add up, so a bisection finds them: the fp32 reference runs with only a range of
    tensors rounded, and a range with a large error is split.
    """
    int8, graph = Int8Model(calibrated), calibrated.graph
    traces = [trace_tensors(calibrated, pixels) for pixels in images]
    fp32_outputs = [[trace[index] for index in graph.output_indices] for trace in traces]

    def measure_variance(indices: Sequence[int]) -> float:
        outputs = (_run_with_rounding(int8, trace, set(indices)) for trace in traces)
        return measure_error_variance(calibrated, fp32_outputs, outputs)

    rounded = [i for i in graph.live_indices[1:] if graph[i].quantization == "own" and i not in int8.unrounded]
    total = measure_variance(rounded)
    fractions, pending = {}, [(rounded, total)] if total else []
    while pending:
        indices, variance = pending.pop()
        if variance < MIN_ERROR_FRACTION * total:
            continue
        if len(indices) == 1:
            fractions[indices[0]] = variance / total
        else:
            halves = indices[: len(indices) // 2], indices[len(indices) // 2 :]
            pending += [(half, measure_variance(half)) for half in halves]
    return fractions


def _run_with_rounding(int8: Int8Model, trace: Sequence[Floats], indices: Set[int]) -> list[Floats]:
    """Return the fp32 outputs if only the tensors `indices` are rounded. `trace` has every tensor without rounding."""
    model, tensors = int8.model, list(trace)
    for index in model.graph.live_indices:
        operands = model.graph[index].operands
        if any(tensors[operand] is not trace[operand] for operand in operands):
            tensors[index] = run_node(model, index, [tensors[operand] for operand in operands])
        if index in indices:
            scale, zero_point = int8.quant_params[index]
            x, steps = tensors[index], scale / int8.get_channel_scales(index)
            rounded = np.rint(x / steps).clip(-zero_point, LEVELS - zero_point) * steps
            tensors[index] = rounded - (rounded - x).mean((0, 1)) * (x[..., 0].size > 1)  # as bias correction does
    return [tensors[index] for index in model.graph.output_indices]
