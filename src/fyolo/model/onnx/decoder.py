"""Recognizes the decoder: finds, for each level, the coders that reproduce the tail's response to probes.

No op of the tail is matched, so it does not matter how an exporter spelled it. Some files leave the boxes undecoded.
For those, the convention follows from the layout, which differs between the families that do so.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import permutations, product
from typing import Literal, NamedTuple

import numpy as np

from fyolo.model.heads import (
    MAX_DFL_BINS,
    AnyBoxCoder,
    Decoder,
    DflBoxCoder,
    DistanceBoxCoder,
    GeometricMeanScoreCoder,
    Head,
    SigmoidScoreCoder,
    Yolov5BoxCoder,
    YoloxBoxCoder,
)
from fyolo.model.math_ops import Array, NumpyMath
from fyolo.model.onnx.patterns import find_stem_activation
from fyolo.model.onnx.protobuf import UnsupportedModelError
from fyolo.model.onnx.source_graph import SourceGraph
from fyolo.model.onnx.tail import Level, Probe, Tail, is_nms_op

_MAX_ANCHORS = 6
_MASK_COEFFICIENT_COUNT = 32  # after the classes of each anchor, in YOLOv5's segmentation head
_SCORE_TOLERANCE = 1e-4
_BOX_TOLERANCE = 2e-3  # in cells. Constants may have been rounded to float16, or have drifted in training.


class Channels(NamedTuple):
    """Some channels of a head convolution's output, times `gain`."""

    tensor: str
    indices: range
    gain: float = 1.0

    def read_logits(self, probe: Probe) -> Array:
        return probe.logits[self.tensor][self.indices] * self.gain


class Candidate(NamedTuple):
    """The channels that predict one of a cell's boxes."""

    box: Channels
    objectness: Channels | None
    classes: Channels


@dataclass(frozen=True)
class HeadMatch:
    candidates: tuple[Candidate, ...]  # one for each anchor
    box_coder: AnyBoxCoder
    score_coder: SigmoidScoreCoder | GeometricMeanScoreCoder
    has_decoded_boxes: bool = True

    @property
    def channels(self) -> list[Channels]:
        """The channels of the imported head's output, in order."""
        return [channels for candidate in self.candidates for channels in candidate if channels]

    @property
    def channel_count(self) -> int:
        return sum(len(channels.indices) for channels in self.channels)

    @property
    def class_count(self) -> int:
        return len(self.candidates[0].classes.indices)

    def gather_output(self, tensors: Mapping[str, Array]) -> Array:
        """Return the head's (h, w, c) output for the first image, from the file's NCHW `tensors`."""
        parts = [tensors[name][0, indices.start : indices.stop] * gain for name, indices, gain in self.channels]
        return np.concatenate(parts).transpose(1, 2, 0)


class DecoderMatch(NamedTuple):
    heads: list[HeadMatch]
    selector: Literal["nms", "top_k"]
    omitted_task: Literal["segmentation", "pose"] | None  # what the file predicts besides boxes

    @property
    def tensors(self) -> list[str]:
        """The outputs of the head convolutions that the heads read."""
        return list(dict.fromkeys(channels.tensor for head in self.heads for channels in head.channels))

    def build_decoder(self) -> Decoder:
        heads = (Head(f"output{index}", head.box_coder, head.score_coder) for index, head in enumerate(self.heads))
        return Decoder(tuple(heads), self.heads[0].class_count, self.selector)


def match_decoder(graph: SourceGraph) -> DecoderMatch:
    tail = Tail(graph)
    heads: list[HeadMatch] = []
    omitted_task: Literal["segmentation", "pose"] | None = None
    for level in tail.levels:
        matcher = _LevelMatcher(graph, tail, level)
        head = matcher.match_head()
        if head is None and level is tail.levels[0] and len(tail.levels) > 1 and matcher.is_mask_prototype():
            omitted_task = "segmentation"
            continue
        if head is None or (heads and head.class_count != heads[0].class_count):
            tensor, (rows, columns) = next(iter(level.channel_counts)), level.grid
            raise UnsupportedModelError(
                next(iter(graph.consumers[tensor]), graph.producers[tensor]),
                f"the {list(level.channel_counts.values())} channels of the last convolutions on the {rows}x{columns} "
                "grid are not decoded as in a supported family",
            )
        heads.append(head)
        if head.channel_count < sum(level.channel_counts.values()):
            omitted_task = omitted_task or "pose"
    selection_ops = {node.op for node in tail.selection_nodes}
    is_nms_free = "TopK" in selection_ops and not any(map(is_nms_op, selection_ops))
    return DecoderMatch(heads, "top_k" if is_nms_free else "nms", omitted_task)


class _LevelMatcher:
    def __init__(self, graph: SourceGraph, tail: Tail, level: Level) -> None:
        self._graph, self._level, self._imgsz, (rows, columns) = graph, level, graph.imgsz, level.grid
        self._level_count = len(tail.levels)
        self._stride = 1 << max(round(math.log2(max(graph.imgsz) / max(level.grid))), 0)
        self._probes = [tail.probe_cell(level, columns // 3, rows // 2), tail.probe_cell(level, columns - 1, rows // 4)]

    def is_mask_prototype(self) -> bool:
        """Whether the level is one convolution whose activation is an output of its own."""
        (tensor, *others), results = self._level.channel_counts, self._probes[0].fields
        return (
            not others and bool(results) and all(self._graph.dims[name] == self._graph.dims[tensor] for name in results)
        )

    def match_head(self) -> HeadMatch | None:
        if self._level.grid != tuple(-(-size // self._stride) for size in self._imgsz):
            return None
        layouts = [(layout, coder) for layout in self._iter_layouts() if (coder := self._match_scores(layout))]
        for layout, score_coder in layouts:
            for candidates, box_coder in self._iter_box_coders(layout):
                if self._has_boxes(candidates, box_coder):
                    return HeadMatch(candidates, box_coder, score_coder)
        for layout, score_coder in layouts:
            if len(layout) == 1 and (raw_coder := self._match_undecoded_boxes(layout[0], score_coder)):
                return HeadMatch(layout, raw_coder, score_coder, has_decoded_boxes=False)
        return None

    def _iter_layouts(self) -> Iterator[tuple[Candidate, ...]]:
        """Yield the ways in which a supported head could use the level's channels."""
        tensors = [Channels(name, range(count)) for name, count in self._level.channel_counts.items()]
        for box, classes in permutations(tensors, 2):
            if len(box.indices) % 4 == 0:
                objectness = [each for each in tensors if len(each.indices) == 1 and each != classes]
                yield from ((Candidate(box, each, classes),) for each in (*objectness, None))
        if len(tensors) > 1:
            return
        ((name, channels, _),) = tensors
        for anchor_count, unused_count in product(range(1, _MAX_ANCHORS + 1), (0, _MASK_COEFFICIENT_COUNT)):
            size, remainder = divmod(len(channels), anchor_count)
            if remainder == 0 and size > 5 + unused_count:
                groups = (channels[start : start + size - unused_count] for start in channels[::size])
                yield tuple(Candidate(*(Channels(name, r) for r in (g[:4], g[4:5], g[5:]))) for g in groups)
        for size in range(4, min(len(channels), 4 * MAX_DFL_BINS + 1), 4):
            yield (Candidate(Channels(name, channels[-size:]), None, Channels(name, channels[:-size])),)
            yield (Candidate(Channels(name, channels[:size]), None, Channels(name, channels[size:])),)

    def _match_scores(self, layout: Sequence[Candidate]) -> SigmoidScoreCoder | GeometricMeanScoreCoder | None:
        def compute_factors(probe: Probe, candidate: Candidate) -> Array:
            channels = filter(None, (candidate.objectness, candidate.classes))
            return np.asarray(NumpyMath.sigmoid(np.concatenate([each.read_logits(probe) for each in channels])))

        factors = [(probe, compute_factors(probe, candidate)) for probe in self._probes for candidate in layout]
        has_objectness = layout[0].objectness is not None
        if all(_has_fields(probe, values, _SCORE_TOLERANCE) for probe, values in factors):
            return SigmoidScoreCoder("objectness" if has_objectness else None)
        for exponent, coder in ((1, SigmoidScoreCoder()), (0.5, GeometricMeanScoreCoder())) if has_objectness else ():
            if all(_has_fields(probe, (x[0] * x[1:]) ** exponent, _SCORE_TOLERANCE) for probe, x in factors):
                return coder
        return None

    def _iter_box_coders(self, layout: tuple[Candidate, ...]) -> Iterator[tuple[tuple[Candidate, ...], AnyBoxCoder]]:
        (first, *others), stride = layout, self._stride
        bin_count = len(first.box.indices) // 4
        if bin_count == 1 and first.objectness:
            yield from ((layout, Yolov5BoxCoder(anchors)) for anchors in self._iter_anchors(layout))
        if others or bin_count > MAX_DFL_BINS:
            return
        for cell_offset in (0.5, 0.0):
            if bin_count > 1:
                yield layout, DflBoxCoder(bin_count, stride=stride, cell_offset=cell_offset)
                continue
            coder = DistanceBoxCoder(stride=stride, cell_offset=cell_offset)
            yield layout, coder
            yield layout, replace(coder, is_logarithmic=True)
            yield (first._replace(box=first.box._replace(gain=1 / stride)),), coder  # the convolution yields pixels
        if bin_count == 1:
            yield layout, YoloxBoxCoder(stride=stride)

    def _iter_anchors(self, layout: Sequence[Candidate]) -> Iterator[tuple[tuple[float, float], ...]]:
        """Yield the anchors that would explain the first probe, were a candidate's first fields its xywh or xyxy."""
        probe = self._probes[0]
        factors = np.array([(2 * NumpyMath.sigmoid(candidate.box.read_logits(probe)[2:])) ** 2 for candidate in layout])
        for fields in probe.fields.values():
            if len(fields) % len(layout) == 0 and len(fields) >= 4 * len(layout):
                boxes = fields.reshape(len(layout), -1)[:, :4].astype(np.float64)
                for sizes in (boxes[:, 2:], boxes[:, 2:] - boxes[:, :2]):
                    if (sizes > 0).all():
                        yield tuple((width, height) for width, height in (sizes / factors).round(3).tolist())

    def _has_boxes(self, layout: Sequence[Candidate], coder: AnyBoxCoder) -> bool:
        """Whether the tail yields the boxes that `coder` decodes: xyxy or xywh, in pixels or fractions of the input."""
        grid, input_size = self._level.grid, np.tile(self._imgsz[::-1], 2)
        priors = coder.get_priors(grid, self._imgsz)
        for probe, (candidate, prior) in product(self._probes, zip(layout, priors, strict=True)):
            fields = candidate.box.read_logits(probe).astype(np.float64)
            xyxy = np.array(coder.decode_xyxy(list(fields), probe.cell_xy, grid, prior, NumpyMath))
            xywh = np.concatenate([(xyxy[:2] + xyxy[2:]) / 2, xyxy[2:] - xyxy[:2]])
            if not any(
                _has_fields(probe, box * scale, _BOX_TOLERANCE * self._stride * scale / input_size)
                for box, scale in product((xyxy, xywh), (input_size, 1))
            ):
                return False
        return True

    def _match_undecoded_boxes(self, candidate: Candidate, score_coder: object) -> AnyBoxCoder | None:
        """Return the box coder if the tail outputs all of the level's channels, and only applies the score coder."""
        probe, bin_count = self._probes[0], len(candidate.box.indices) // 4
        used_count = sum(len(channels.indices) for channels in candidate if channels)
        if used_count != sum(self._level.channel_counts.values()) or not all(
            _has_fields(each, candidate.box.read_logits(each), _SCORE_TOLERANCE) for each in self._probes
        ):
            return None
        if bin_count == 1:
            is_yolox = score_coder == SigmoidScoreCoder("objectness") and len(probe.fields) == 1
            return YoloxBoxCoder(stride=self._stride) if is_yolox else None
        if bin_count > MAX_DFL_BINS:
            return None
        is_corner_based = bin_count != 16 and not candidate.objectness and self._is_nanodet_plus(candidate)
        return DflBoxCoder(bin_count, stride=self._stride, cell_offset=0.0 if is_corner_based else 0.5)

    def _is_nanodet_plus(self, candidate: Candidate) -> bool:
        """It measures distances from a cell's corner, whereas NanoDet, PicoDet and YOLOv8 use the cell's center.

        It differs from NanoDet in its fourth level and its head's 5x5 depthwise filters, and from PicoDet in its
        activation.
        """
        graph = self._graph
        convs = [node for node in graph.find_ancestors([candidate.box.tensor]) if node.op == "Conv"]
        has_5x5_head = any(graph.dims[node.inputs[1]][1:] == (1, 5, 5) for node in convs[-3:])
        return (self._level_count == 4 or has_5x5_head) and find_stem_activation(graph) != "hardswish"


def _has_fields(probe: Probe, expected: Array, tolerance: Array | float) -> bool:
    """Whether `expected` is a contiguous part of one of the probe's results."""
    tolerances = np.broadcast_to(tolerance, expected.shape)
    for fields in probe.fields.values():
        starts = np.arange(len(fields) - len(expected) + 1)
        for offset, value in enumerate(expected):
            starts = starts[abs(fields[starts + offset] - value) <= tolerances[offset]]
            if not starts.size:
                break
        else:
            return True
    return False
