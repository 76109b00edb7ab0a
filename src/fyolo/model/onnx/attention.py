"""Converts the two matrix products of a self-attention, and the softmax between them, to one `Attention` node."""

from dataclasses import dataclass

import numpy as np

from fyolo.errors import ModelError
from fyolo.model.graph import ChannelIds
from fyolo.model.onnx.network_builder import NetworkBuilder
from fyolo.model.onnx.views import View
from fyolo.model.ops import Attention


@dataclass(frozen=True)
class AttentionWeights:
    """`queries @ keys.T * scale`, optionally after a softmax over the keys and a transpose of the last two axes."""

    queries: View  # (..., pixels, channels)
    keys: View  # likewise
    scale: float
    is_normalized: bool = False
    is_transposed: bool = False


def swap_last_axes(view: View) -> View:
    return View(view.element_ids.swapaxes(-1, -2), view.scale)


def add_attention(builder: NetworkBuilder, weights: AttentionWeights, values: View, batch_size: int) -> View:
    """Return the product of the untransposed `weights` and `values`, which is (..., pixels, channels)."""
    pixel_count = values.element_ids.shape[-2]
    height, width, _ = builder.get_shape(View(values.element_ids.ravel()[:1]).split_ids()[0])
    area_count = max(height * width // pixel_count, 1)
    pixel_indices = np.arange(area_count * pixel_count).reshape(area_count, 1, pixel_count, 1)

    def get_head_channels(view: View) -> ChannelIds:
        """Return (heads, channels) ids, if `view` is (batch, areas, heads, pixels, channels) of whole feature maps."""
        ids, is_divisible = view.element_ids, view.element_ids[..., 0].size % (batch_size * height * width) == 0
        if is_divisible and ids.shape[:-1] == values.element_ids.shape[:-1]:
            ids = ids.reshape(batch_size, area_count, -1, pixel_count, ids.shape[-1])[0]
            channel_ids = View(ids[:1, :, :1]).split_ids()[0]
            if np.array_equal(ids, View.from_channels(channel_ids, pixel_indices).element_ids):
                return channel_ids[0, :, 0]
        raise ModelError("its operands are not the heads of a self-attention over pixels")

    operand_ids = [get_head_channels(view) for view in (weights.queries, weights.keys, values)]
    queries, keys, value_index = (builder.select_channels(ids.ravel()) for ids in operand_ids)
    head_count = len(operand_ids[0])
    index = builder.add_node(Attention((queries, keys, value_index), head_count, weights.scale, area_count))
    result = View.from_channels(builder.get_channel_ids(index).reshape(head_count, 1, -1), pixel_indices).element_ids
    return View(np.broadcast_to(result, (batch_size, *result.shape)).reshape(values.element_ids.shape), values.scale)
