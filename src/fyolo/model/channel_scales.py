"""Scaling the channels of a model's tensors without changing the function that it computes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fyolo.model.model import Floats, Model

ChannelScales = Sequence[Floats]  # for each channel of each node


def apply_channel_scales(model: Model, scales: ChannelScales) -> Model:
    """Return `model` with each tensor's channels multiplied by `scales`. Batch norm statistics are unchanged.

    Only convolution weights change, so `scales` must be equal within each channel group, and 1 wherever an op or an
    activation is not scale-equivariant.
    """
    weights = dict(model.require_weights())
    for index, conv in model.iter_convs():
        input_scales = scales[conv.inputs[0]].reshape(conv.groups, -1).repeat(conv.channels // conv.groups, 0)
        weights[f"{index}.weight"] = weights[f"{index}.weight"] / input_scales[:, :, None, None]
        for name in (f"{index}.bias", f"{index}.scale" if conv.batch_norm else f"{index}.weight"):
            weights[name] = np.ascontiguousarray((weights[name].T * scales[index]).T)
    return model.with_weights(weights)


def record_channel_scales(calibrated: Model, scales: ChannelScales) -> Model:
    tensors = {f"{index}.gain": node_scales for index, node_scales in enumerate(scales)}
    return replace(calibrated, calibration={**(calibrated.calibration or {}), **tensors})


def remove_calibration(model: Model) -> Model:
    """Return `model` with its weights from before equalization.

    Equalization shrinks many filters tenfold, which would multiply their effective learning rate by ten.
    """
    if (calibration := model.calibration) is None:
        return model
    scales = (calibration.get(f"{i}.gain", np.ones(shape.channels, np.float32)) for i, shape in enumerate(model.shapes))
    return apply_channel_scales(model, list(map(np.reciprocal, scales)))
