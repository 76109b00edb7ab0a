"""A complete model. The constructor validates it, so no back end sees an inconsistent graph."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fyolo.errors import ModelError
from fyolo.model.graph import Graph, Shape, Size
from fyolo.model.heads import Decoder, Head
from fyolo.model.ops import BATCH_NORM_EPSILON, Conv
from fyolo.model.preprocessing import Preprocessing

Floats = NDArray[np.float32]
Pixels = NDArray[np.uint8]
Tensors = Mapping[str, Floats]
Layout = dict[str, tuple[int, ...]]

MAX_PARAMETERS = 500_000_000
MAX_FILE_BYTES = 1 << 31  # holds `MAX_PARAMETERS` in float32, and is the limit of ONNX and TFLite
MAX_SCORES = 1 << 27
WEIGHT_BIT_COUNT = 2  # the low bits of each integer weight that a calibration stores
_MIN_SCALE = float(np.finfo(np.float32).tiny)
_MIN_VALUES = {"variance": 0, "gain": _MIN_SCALE, "channel_scale": _MIN_SCALE}  # by the suffix of a tensor's name


@dataclass(frozen=True, eq=False)
class Model:
    """Preprocessing, a graph and an optional decoder. Without a decoder, an engine can still compute the outputs.

    `weights` contains "N.weight" (OIHW) and "N.bias" for convolution N, and with batch norm "N.scale", "N.mean" and
    "N.variance". A model without weights can be measured and trained, but not run.

    `calibration`, for INT8, contains "N.range" (min, max) for every node and "N.correction" (the bias correction) for
    every convolution. It may contain the channel scales of equalization, as "N.gain" if they are folded into the
    weights and otherwise as "N.channel_scale", and a convolution's "N.weight_scale" and "N.weight_bits" (see
    `int8.encode_weight`). It is valid only for these weights, so `with_weights` drops it.
    """

    graph: Graph
    imgsz: Size
    decoder: Decoder | None = None
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    names: tuple[str, ...] | None = None
    weights: Tensors | None = field(default=None, repr=False)
    calibration: Mapping[str, NDArray[Any]] | None = field(default=None, repr=False)
    architecture: str | None = None  # with its settings, such as "m1 cm=0.5"
    family: str | None = None  # of an imported ONNX model: a key of `FAMILY_PREPROCESSING`, if it was recognized
    backbone: str | None = None  # the source of pretrained backbone weights
    has_random_weights: bool = False
    holdout: str | None = None  # identifies the images that training held out, if its dataset had no val split
    aspect_ratio_range: tuple[float, float] | None = None  # of the training images' width / height, if known
    slice_size: int | None = None  # the window side that it was trained with, and the default of `slice`
    int8_report: str | None = None  # the outcome of calibration, in words
    notes: Mapping[str, str] = field(default_factory=dict)  # free text for `fyolo info`; no code depends on it

    def __post_init__(self) -> None:
        self.preprocessing.check_fields(self.shapes[0].channels)
        _ = self.graph.dtypes  # raises if a node mixes dtypes
        if not self.graph.outputs:
            raise ModelError("the graph has no outputs")
        if self.decoder is not None:
            self._check_decoder(self.decoder)
        if self.aspect_ratio_range and not 0 < self.aspect_ratio_range[0] <= self.aspect_ratio_range[1] < math.inf:
            raise ModelError(f"aspect_ratio_range={self.aspect_ratio_range} must be positive and ascending")
        if self.parameter_count > MAX_PARAMETERS:
            raise ModelError(f"the model has {self.parameter_count:,} parameters; the limit is {MAX_PARAMETERS:,}")
        if self.names is not None and len(self.names) != self.class_count:
            raise ModelError(f"the model has {self.class_count} classes, but {len(self.names)} names are given")
        if self.weights is not None:
            _check_tensors(self.weights, self.weight_layout)
        if self.calibration is not None:
            layout: Layout = {f"{index}.range": (2,) for index in range(len(self.graph))}
            layout |= {f"{index}.correction": (conv.channels,) for index, conv in self.iter_convs()}
            if "0.gain" in self.calibration:
                layout |= {f"{index}.gain": (shape.channels,) for index, shape in enumerate(self.shapes)}
            for index, shape in enumerate(self.shapes):
                if f"{index}.channel_scale" in self.calibration:
                    layout[f"{index}.channel_scale"] = (shape.channels,)
            for index, conv in self.iter_convs():
                if f"{index}.weight_bits" in self.calibration:
                    byte_count = math.ceil(math.prod(self.weight_layout[f"{index}.weight"]) / 8)
                    layout[f"{index}.weight_bits"] = (WEIGHT_BIT_COUNT, byte_count)
                    layout[f"{index}.weight_scale"] = (conv.channels,)
            _check_tensors(self.calibration, layout)

    @cached_property
    def shapes(self) -> tuple[Shape, ...]:
        return self.graph.infer_shapes(self.imgsz)

    @property
    def output_shapes(self) -> list[Shape]:
        return [self.shapes[index] for index in self.graph.output_indices]

    @cached_property
    def weight_layout(self) -> Layout:
        """The name and shape of every weight, in the order of a Darknet file."""
        layout: Layout = {}
        for index, conv in self.iter_convs():
            for name in ("bias", "scale", "mean", "variance") if conv.batch_norm else ("bias",):
                layout[f"{index}.{name}"] = (conv.channels,)
            group_channels = self.shapes[conv.inputs[0]].channels // conv.groups
            layout[f"{index}.weight"] = (conv.channels, group_channels, conv.window.size, conv.window.size)
        return layout

    @property
    def heads(self) -> tuple[Head, ...]:
        return self.require_decoder().heads

    @property
    def class_count(self) -> int:
        return self.decoder.class_count if self.decoder else 0

    @property
    def labels(self) -> tuple[str, ...]:
        """The class names, or the class ids as strings if the model has no names."""
        return self.names or tuple(map(str, range(self.class_count)))

    @property
    def parameter_count(self) -> int:
        """The number of trainable values, which excludes batch norm's running statistics."""
        trainable = (shape for name, shape in self.weight_layout.items() if not name.endswith(("mean", "variance")))
        return sum(map(math.prod, trainable))

    @property
    def macs(self) -> int:
        return sum(self.count_node_macs(index) for index, _ in self.iter_convs())

    @property
    def candidate_count(self) -> int:
        """The number of boxes that the heads predict."""
        return sum(math.prod(self.get_grid(head)) * len(head.anchors) for head in self.heads)

    def get_grid(self, head: Head) -> Size:
        """Return the rows and columns of the output that `head` reads."""
        return self.shapes[self.graph.outputs[head.output]][:2]

    def get_priors(self, head: Head) -> list[tuple[float, float]]:
        """Return the widths and heights of the anchors of `head`, as fractions of the input."""
        return head.box_coder.get_priors(self.get_grid(head), self.imgsz)

    def count_node_macs(self, index: int) -> int:
        """Return the multiply-accumulates of node `index`. Only convolutions count."""
        return math.prod(self.weight_layout.get(f"{index}.weight", (0,))) * math.prod(self.shapes[index][:2])

    def iter_convs(self) -> Iterator[tuple[int, Conv]]:
        return ((index, node) for index, node in enumerate(self.graph) if isinstance(node, Conv))

    def with_weights(self, weights: Tensors, graph: Graph | None = None) -> Model:
        """Return a copy with `weights`, and therefore without `calibration` and `int8_report`."""
        return replace(self, graph=graph or self.graph, weights=weights, calibration=None, int8_report=None)

    def without_provenance(self) -> Model:
        """Return a copy without `notes` and the fields that record where the weights came from."""
        return replace(
            self, architecture=None, backbone=None, holdout=None, has_random_weights=False, int8_report=None, notes={}
        )

    def with_heads(self, heads: tuple[Head, ...]) -> Model:
        return replace(self, decoder=replace(self.require_decoder(), heads=heads))

    def require_decoder(self) -> Decoder:
        if self.decoder is None:
            raise ModelError("This model has no decoder, so its outputs are not boxes. Use a detection model.")
        return self.decoder

    def require_weights(self) -> Tensors:
        if self.weights is None:
            raise ModelError("This model has no weights. Pass a .weights file with --weights, or train it.")
        return self.weights

    def get_conv(self, index: int) -> Conv:
        """Return convolution `index`. For index 0 it is the 1x1 convolution that normalizes the pixels."""
        node = Conv((-1,), self.shapes[0].channels) if index == 0 else self.graph[index]
        assert isinstance(node, Conv)
        return node

    def fold_batch_norm(self, index: int) -> tuple[Floats, Floats]:
        """Return the OIHW weight and the bias of `get_conv(index)`, with its batch norm folded in."""
        if index == 0:
            return self.preprocessing.get_conv_weights(self.shapes[0].channels)
        weights = self.require_weights()
        weight, bias = weights[f"{index}.weight"], weights[f"{index}.bias"]
        if f"{index}.scale" not in weights:
            return weight, bias
        std = np.sqrt(weights[f"{index}.variance"] + BATCH_NORM_EPSILON)
        scale = np.divide(weights[f"{index}.scale"], std, dtype=np.float32)
        return weight * scale[:, None, None, None], bias - weights[f"{index}.mean"] * scale

    def _check_decoder(self, decoder: Decoder) -> None:
        if decoder.class_count < 1:
            raise ModelError(f"class_count is {decoder.class_count}; a decoder needs at least one class")
        if [head.output for head in decoder.heads] != list(self.graph.outputs):
            raise ModelError("the decoder needs one head for each output of the graph, in the same order")
        for head, shape in zip(decoder.heads, self.output_shapes, strict=True):
            head.box_coder.check_fields()
            if shape.channels != (expected := head.count_channels(decoder.class_count)):
                raise ModelError(
                    f"a head with {len(head.anchors)} anchors and {decoder.class_count} classes needs {expected} "
                    f"channels, but output {head.output!r} has {shape.channels}"
                )
        if self.candidate_count * decoder.class_count > MAX_SCORES:
            raise ModelError(f"the heads exceed the limit of {MAX_SCORES:,} scores; use a smaller imgsz")


def flush_subnormals(tensor: Floats) -> Floats:
    """Weight decay leaves subnormal numbers in dead filters, and many CPUs multiply those far more slowly than 0."""
    return np.where(abs(tensor) < np.finfo(np.float32).tiny, np.float32(0), tensor)


def check_file_size(path: Path) -> int:
    """Return the size of the model file `path`, in any format, if it is within the limit."""
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise ModelError(f"its size of {size:,} bytes exceeds the limit of {MAX_FILE_BYTES:,}")
    return size


def _check_tensors(tensors: Tensors, layout: Layout) -> None:
    if mismatched := sorted(tensors.keys() ^ layout.keys()):
        name = mismatched[0]
        raise ModelError(f"tensor {name} is {'missing' if name in layout else 'not part of the graph'}")
    for name, tensor in tensors.items():
        dtype = "uint8" if name.endswith("weight_bits") else "float32"
        if tensor.shape != layout[name] or tensor.dtype != dtype:
            raise ModelError(f"tensor {name} is {tensor.dtype} {tensor.shape}; the graph needs {dtype} {layout[name]}")
        min_value = _MIN_VALUES.get(name.partition(".")[2])
        if not np.isfinite(tensor).all() or (min_value is not None and tensor.min() < min_value):
            raise ModelError(f"tensor {name} contains invalid values: the file is corrupt, or training diverged")
