"""Infers a detector's family from its structure, and with it the conventions that its file does not contain."""

from fyolo.model.graph import Size
from fyolo.model.heads import DflBoxCoder, DistanceBoxCoder, GeometricMeanScoreCoder, Yolov5BoxCoder, YoloxBoxCoder
from fyolo.model.onnx.decoder import DecoderMatch
from fyolo.model.onnx.metadata import get_export_size
from fyolo.model.onnx.patterns import find_stem_activation, match_affine
from fyolo.model.onnx.protobuf import OnnxFile
from fyolo.model.onnx.source_graph import SourceGraph

DEFAULT_SIZE = 640  # of a dynamic input, unless the metadata or `_FAMILY_SIZES` has another
_FAMILY_SIZES = {"nanodet": 320, "picodet": 320}


def identify_family(graph: SourceGraph, decoder: DecoderMatch) -> str | None:
    """Return a key of `FAMILY_PREPROCESSING`, or None if the preprocessing cannot be known."""
    if _has_own_normalization(graph):
        return None
    head = decoder.heads[0]
    match head.box_coder:
        case Yolov5BoxCoder() | DistanceBoxCoder(cell_offset=0.5) | DflBoxCoder(bin_count=16, cell_offset=0.5):
            return "ultralytics"
        case YoloxBoxCoder():
            return "yolox"
        case DistanceBoxCoder():
            return "rtmdet"
        case DflBoxCoder(bin_count=8):
            activation = find_stem_activation(graph)
            if activation == "hardswish" or isinstance(head.score_coder, GeometricMeanScoreCoder):
                return "picodet"
            return None if activation == "relu6" else "nanodet"  # its EfficientNet-Lite is normalized differently
    return None


def identify_exporter_family(graph: SourceGraph, exporter: str) -> str | None:
    """Like `identify_family`, given only the `exporter` that the layout of the outputs belongs to."""
    if _has_own_normalization(graph):
        return None
    if exporter == "paddle" and find_stem_activation(graph) == "hardswish":
        return "picodet"
    return exporter if exporter == "ultralytics" else None


def get_default_size(file: OnnxFile, graph: SourceGraph, family: str | None) -> Size:
    if graph.has_dynamic_size and family in _FAMILY_SIZES and get_export_size(file.metadata) is None:
        return _FAMILY_SIZES[family], _FAMILY_SIZES[family]
    return graph.imgsz


def _has_own_normalization(graph: SourceGraph) -> bool:
    return any(node.op == "Cast" or match_affine(graph, node) for node in graph.consumers[graph.image])
