"""INT8 for runtimes that round after every operator. The native engine rounds once for each fused layer."""

import math
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from fyolo.model.activations import ACTIVATIONS, LEAKY_SLOPE, LOGIT_LIMIT
from fyolo.model.fusion import is_output_concat
from fyolo.model.heads import Head
from fyolo.model.int8 import LEVELS, Int8Model, QuantParams
from fyolo.model.model import Model

# An output's range is limited to the logits that can change a detection. A softmax needs its largest logits, and one
# with a background class is invariant to a shift.
_USEFUL_LOGITS = {"yolo": (-LOGIT_LIMIT, LOGIT_LIMIT), "region": (-LOGIT_LIMIT, math.inf)}
_MIN_SPLIT_SCALE_RATIO = 3  # of an activation's input scale to its output scale
_MAX_SPLIT_MAC_FRACTION = 1 / 16
_MAX_ACTIVATION_LAG = 0.5  # x - f(x) for x > 0, for the activations that approach the identity


class LeakyBranch(NamedTuple):
    """One sign of a leaky convolution: its result times `slope`, with `quant_params` that clip the other sign to 0."""

    slope: float
    quant_params: QuantParams


class PerOpInt8Model(Int8Model):
    """Every uint8 tensor is rounded, and so is every activation's input. `float_heads` exempts output convolutions.

    A leaky ReLU's input extends ten times as far below zero as its output, so its scale is several times coarser. A
    convolution in `split` avoids that: it runs once for each `LeakyBranch`, and their sum matches the native engine.
    """

    def __init__(self, model: Model, float_heads: bool, split: Literal["none", "worst", "all"] = "none") -> None:
        super().__init__(_remove_channel_scales(model))
        heads = dict(zip(model.graph.output_indices, model.decoder.heads if model.decoder else (), strict=False))
        graph = model.graph
        concats = {
            n: index for index in graph.output_indices if is_output_concat(graph, index) for n in graph[index].operands
        }
        exempt = {*graph.output_indices, *concats} if float_heads else set()
        for index in filter(self.is_quantized, self.unrounded - exempt):
            output = concats.get(index, index)  # a concat and its operands share one range
            limits = self._calibration[f"{output}.range"].clip(*_get_useful_range(heads.get(output)))
            self.quant_params[index] = QuantParams.from_range(*limits.tolist())
            self.unrounded.remove(index)
        leaky = {index for index, conv in model.iter_convs() if conv.activation == "leaky" and split != "none"}
        rounded = self.quant_params.keys() - self.unrounded
        self.split = {index for index in leaky & rounded if split == "all" or self._is_worth_splitting(index)}

    def get_leaky_branches(self, index: int) -> tuple[LeakyBranch, LeakyBranch]:
        scale = self.quant_params[index].scale
        return LeakyBranch(1, QuantParams(scale, 0)), LeakyBranch(LEAKY_SLOPE, QuantParams(scale, LEVELS))

    def get_preactivation_params(self, index: int) -> QuantParams:
        """Return the quantization parameters of the activation's input, which cover the node's output range."""
        name, params = self.model.graph[index].activation, self.quant_params[index]
        positive_levels = LEVELS - params.zero_point
        if ACTIVATIONS[name].is_clamp:
            return params
        if name == "leaky":
            scale_ratio = (positive_levels + params.zero_point / LEAKY_SLOPE) / LEVELS
            if scale_ratio > 1.6:  # with an integer ratio, positive values are not rounded a second time
                scale_ratio = round(scale_ratio)
            return QuantParams(params.scale * scale_ratio, LEVELS - math.ceil(positive_levels / scale_ratio))
        low, high = ACTIVATIONS[name].input_range
        return QuantParams.from_range(
            low, high if high < math.inf else positive_levels * params.scale + _MAX_ACTIVATION_LAG
        )

    def _is_worth_splitting(self, index: int) -> bool:
        """Errors accumulate in deep networks, whose layers are cheap. Splitting a shallow one would double its time."""
        scale_ratio = round(self.get_preactivation_params(index).scale / self.quant_params[index].scale)
        is_cheap = self.model.count_node_macs(index) <= _MAX_SPLIT_MAC_FRACTION * self.model.macs
        return scale_ratio >= _MIN_SPLIT_SCALE_RATIO and is_cheap


def _remove_channel_scales(model: Model) -> Model:
    """Return `model` with one range for all channels of each tensor, since these runtimes round before any scaling."""
    if model.calibration is None:
        return model
    calibration = dict(model.calibration)
    scaled_indices = {index for index in range(len(model.graph)) if f"{index}.channel_scale" in calibration}
    for index in scaled_indices:
        limits = calibration[f"{index}.range"] / calibration.pop(f"{index}.channel_scale").min()
        calibration[f"{index}.range"] = limits.clip(*ACTIVATIONS[model.graph[index].activation].output_range)
    for index, conv in model.iter_convs():
        if scaled_indices & {index, *conv.inputs}:
            calibration[f"{index}.correction"] = np.zeros(conv.channels, np.float32)
            for name in ("weight_bits", "weight_scale"):
                calibration.pop(f"{index}.{name}", None)
    return replace(model, calibration=calibration)


def _get_useful_range(head: Head | None) -> tuple[float, float]:
    return _USEFUL_LOGITS.get(head.kind if head else "", (-math.inf, math.inf))
