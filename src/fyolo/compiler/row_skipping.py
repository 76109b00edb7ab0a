"""Row skipping: compute a head's box fields only in the rows where a score can pass the confidence threshold.

A head's *gate* is the channels that bound its scores: objectness if it has one, and otherwise the class logits. The
gate is computed in full, and reduced to a mask of rows. The layers that feed only the rest of the head are *deferred*:
they run after the mask, with their usual kernels, and only for the steps that a marked row depends on. So marked rows
have the bits of a dense run. The other rows keep stale values, which the decoder does not read.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from fyolo.compiler.heads_layout import HeadsLayout
from fyolo.compiler.ir import F32
from fyolo.compiler.kernel_selection import Stage
from fyolo.compiler.kernels.row_mask import RowMaskKernel, RowSkippingKernel
from fyolo.compiler.layers import Layer, Tensor
from fyolo.compiler.layout import View
from fyolo.compiler.schedule import get_enclosing_range, get_input_rows
from fyolo.model.graph import Shape
from fyolo.model.heads import Head, SigmoidScoreCoder, SoftmaxScoreCoder
from fyolo.model.ops import Concat, Conv, Requantize, Slice

_MIN_CHANNELS_PER_GATE_CHANNEL = 16  # in a narrower convolution, a separate gate costs as much as it can save
_MAX_STEP_ROWS = 4  # of a deferred layer: taller steps are more efficient, but fewer of them can be skipped
SCALAR_VIEW = View(F32, 1, 1, 1, packed=True)  # of the threshold, and of a row of a mask


@dataclass(frozen=True)
class _Gate:
    logits: Tensor
    channels: range
    mask: Tensor


class RowSkipping:
    """Rewrites `layers`, whose `outputs` are decoded by `heads`. With no `heads`, it changes nothing."""

    def __init__(self, layers: Sequence[Layer], outputs: Sequence[Tensor], heads: Sequence[Head]) -> None:
        self._outputs, self.layers = outputs, list(layers)
        self._gates = {
            output: gate for output, head in zip(outputs, heads, strict=False) if (gate := self._add_gate(output, head))
        }
        self._owners = self._find_owners()
        for layer in (layer for layer, owner in self._owners.items() if owner):
            layer.max_step_rows = _MAX_STEP_ROWS
        #: Ready for kernel selection, with the deferred layers last.
        self.layers.sort(key=lambda layer: [None, *self._gates].index(self._owners[layer]))
        self.min_logit = Tensor(Shape(1, 1, 1), None, "heads")

    @property
    def layout(self) -> HeadsLayout:
        shapes = tuple(output.shape for output in self._outputs)
        return HeadsLayout(shapes, tuple(index for index, output in enumerate(self._outputs) if output in self._gates))

    @property
    def tensor_offsets(self) -> dict[Tensor, int]:
        """The byte offset of each tensor in the heads buffer."""
        layout = self.layout
        masks = {self._gates[self._outputs[index]].mask: offset for index, offset in layout.mask_offsets.items()}
        heads = dict(zip(self._outputs, layout.head_offsets, strict=True))
        return heads | masks | {self.min_logit: layout.min_logit_offset}

    def wrap_stages(self, stages: Sequence[Stage]) -> list[Stage]:
        """Return the `stages` of `self.layers` with the masks' stages added, and the deferred ones skipping rows."""
        result = []
        for stage in (stage for stage in stages if self._owners[stage.layer] is None):
            gates = (gate for gate in self._gates.values() if gate.logits is stage.layer.output)
            result += [stage, *(self._create_mask_stage(stage, gate) for gate in gates)]
        for output, gate in self._gates.items():
            deferred = [stage for stage in stages if self._owners[stage.layer] is output]
            for stage, head_rows in zip(deferred, _map_steps_to_head_rows(deferred), strict=True):
                kernel, layer = stage.kernel, replace(stage.layer, sources=[*stage.layer.sources, gate.mask])
                views = kernel.output, (*kernel.sources, SCALAR_VIEW)
                wrapper = RowSkippingKernel(kernel.target, *views, kernel, head_rows, partition=kernel.partition)
                result.append(Stage(layer, wrapper))
        return result

    def _add_gate(self, output: Tensor, head: Head) -> _Gate | None:
        """Return the gate of `output`, and add a layer for it if it is a small part of a convolution."""
        channels = _get_gate_channels(head, output.shape.channels)
        if channels is None:
            return None
        producer, channels = _trace_channels({layer.output: layer for layer in self.layers}, output, channels)
        if _can_split_conv(producer, channels):
            index = self.layers.index(producer)
            producer, channels = _select_filters(producer, channels), range(len(channels))
            self.layers.insert(index, producer)
        elif producer.output is output or channels.step > 1:
            return None
        return _Gate(producer.output, channels, Tensor(Shape(output.shape.height, 1, 1), None, "heads"))

    def _find_owners(self) -> dict[Layer, Tensor | None]:
        """Return, for each layer, the gated output that alone depends on it, or None if anything else does."""
        owners: dict[Tensor, Tensor | None] = {output: output for output in self._gates}
        owners |= {gate.logits: None for gate in self._gates.values()}
        for layer in reversed(self.layers):
            owner = owners.setdefault(layer.output, None)
            for source in layer.sources:
                owners[source] = owner if owners.get(source, owner) is owner else None
        return {layer: owners[layer.output] for layer in self.layers}

    def _create_mask_stage(self, producer: Stage, gate: _Gate) -> Stage:
        node = Slice((0,), gate.channels.start, gate.channels.stop)
        layer = Layer(f"{producer.layer.label.split()[0]} row mask", node, [gate.logits, self.min_logit], gate.mask)
        sources = producer.kernel.output, SCALAR_VIEW
        return Stage(layer, RowMaskKernel(producer.kernel.target, SCALAR_VIEW, sources, gate.channels))


def _get_gate_channels(head: Head, channel_count: int) -> range | None:
    """Return the channels whose maximum is at least the logit of every score, if they are evenly spaced."""
    match head.score_coder, len(head.anchors):
        case SigmoidScoreCoder(None), 1:
            return range(head.class_offset, channel_count)
        case SigmoidScoreCoder("objectness") | SoftmaxScoreCoder("objectness"), 1:
            return range(head.box_coder.field_count, head.class_offset)
        case SigmoidScoreCoder("objectness") | SoftmaxScoreCoder("objectness"), anchor_count:
            return range(head.box_coder.field_count, channel_count, channel_count // anchor_count)
    return None


def _trace_channels(producers: Mapping[Tensor, Layer], tensor: Tensor, channels: range) -> tuple[Layer, range]:
    """Follow `channels` of `tensor` back through layers that only copy them. Return their producer and its channels."""
    layer = producers[tensor]
    if _is_identity_conv(layer) or isinstance(layer.node, Concat | Slice | Requantize):
        shift = layer.node.start if isinstance(layer.node, Slice) else 0
        for source in layer.sources:
            shifted = range(channels.start + shift, channels.stop + shift, channels.step)
            is_lossless = tensor.quant_params in (None, source.quant_params)
            if is_lossless and shifted[0] >= 0 and shifted[-1] < source.shape.channels:
                return _trace_channels(producers, source, shifted)
            shift -= source.shape.channels
    return layer, channels


def _is_identity_conv(layer: Layer) -> bool:
    """Whether `layer` is one of `lowering.make_identity_layer`, with nothing fused into it."""
    weights = layer.conv_weights
    return weights is not None and not layer.macs and len(layer.sources) == 1 and bool((weights.weight == 1).all())


def _can_split_conv(layer: Layer, channels: range) -> bool:
    is_plain_conv = isinstance(layer.node, Conv) and layer.node.groups == len(layer.sources) == 1
    return is_plain_conv and layer.output.shape.channels >= _MIN_CHANNELS_PER_GATE_CHANNEL * len(channels)


def _select_filters(layer: Layer, channels: range) -> Layer:
    """Return a copy of the convolution `layer` that computes only `channels`."""
    assert isinstance(layer.node, Conv) and layer.conv_weights is not None
    indices = list(channels)
    arrays = {name: value[indices] for name, value in vars(layer.conv_weights).items() if isinstance(value, np.ndarray)}
    return replace(
        layer,
        label=f"{layer.label} (objectness)",
        node=replace(layer.node, channels=len(indices)),
        sources=list(layer.sources),
        output=Tensor(layer.output.shape._replace(channels=len(indices)), layer.output.quant_params),
        macs=0,
        conv_weights=replace(layer.conv_weights, **arrays),
    )


def _map_steps_to_head_rows(stages: Sequence[Stage]) -> list[tuple[range, ...]]:
    """Return, for each step of each of `stages`, the rows of the last stage's output that depend on it."""
    head, tables = stages[-1].layer.output, []
    dependents = defaultdict(list, {(head, row): [range(row, row + 1)] for row in range(head.shape.height)})
    for stage in reversed(stages):
        step_dependents: list[list[range]] = [[] for _ in range(stage.steps)]
        for row in range(stage.layer.output.shape.height):
            if ranges := dependents[stage.layer.output, row]:
                head_rows = reduce(get_enclosing_range, ranges)
                step_dependents[row // stage.kernel.rows].append(head_rows)
                for source_row in _iter_source_rows(stage, row):
                    dependents[source_row].append(head_rows)
        tables.append(tuple(reduce(get_enclosing_range, ranges or [range(0)]) for ranges in step_dependents))
    return tables[::-1]


def _iter_source_rows(stage: Stage, row: int) -> Iterator[tuple[Tensor, int]]:
    """Yield the tensor and index of each row that can affect output `row` of `stage`.

    In floats that is every row that its step reads, because Winograd's terms cancel exactly only in integers.
    """
    layer, step = stage.layer, row // stage.kernel.rows
    for index, (source, window) in enumerate(stage.source_rows):
        rows = get_input_rows(window, range(step, step + 1))
        if index == 0 and isinstance(layer.node, Conv) and source.quant_params and not layer.pooled:
            rows = get_input_rows(layer.node.window, range(row, row + 1))
        yield from ((source, source_row) for source_row in rows)
