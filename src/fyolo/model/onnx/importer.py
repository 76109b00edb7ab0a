"""Converts an ONNX detector to a `Model`, and verifies the result against the file."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np

from fyolo.errors import FyoloError, ModelError
from fyolo.model import reference
from fyolo.model.class_names import COCO
from fyolo.model.graph import Graph, Size
from fyolo.model.heads import Decoder
from fyolo.model.math_ops import Array
from fyolo.model.model import Model
from fyolo.model.onnx.body import BodyConverter
from fyolo.model.onnx.decoder import DecoderMatch, HeadMatch, match_decoder
from fyolo.model.onnx.families import DEFAULT_SIZE, get_default_size, identify_family
from fyolo.model.onnx.metadata import get_class_names, get_export_size
from fyolo.model.onnx.protobuf import OnnxFile, UnsupportedModelError
from fyolo.model.onnx.source_graph import SourceGraph
from fyolo.model.ops import Concat
from fyolo.model.preprocessing import FAMILY_PREPROCESSING, Preprocessing

_TOLERANCE = 1e-3  # of a head's largest magnitude


class _QuantizedModelError(UnsupportedModelError):
    """The file quantizes its activations, so no fp32 network reproduces its results."""


def import_detector(content: bytes, path: Path) -> Model:
    with explain_errors(path):
        file = OnnxFile(content, path)
        graph = trace_file(file)
        if graph.quantizer:
            raise _QuantizedModelError(graph.quantizer, "the model is already quantized")
        decoder = match_decoder(graph)
        body = BodyConverter(graph, decoder.tensors)
        outputs = {f"output{index}": _add_head_output(graph, body, head) for index, head in enumerate(decoder.heads)}
        network, weights = body.builder.build_graph(outputs)
        family = identify_family(graph, decoder)
        model = build_model(file, graph, network, decoder.build_decoder(), family, decoder.omitted_task)
        _verify_heads(graph, decoder, model := model.with_weights(weights))
        return replace(model, imgsz=get_default_size(file, graph, family))


def trace_file(file: OnnxFile, imgsz: Size | None = None) -> SourceGraph:
    """`imgsz` applies only if the file's input size is dynamic."""
    return SourceGraph(file, imgsz or get_export_size(file.metadata) or (DEFAULT_SIZE, DEFAULT_SIZE))


@contextmanager
def explain_errors(path: Path, can_use_engine: bool = True) -> Iterator[None]:
    """Add the path and the remedy to an error in reading the ONNX file `path`."""
    families = "The supported families are YOLOv5 to YOLO26, YOLOX, NanoDet, PicoDet and RTMDet."
    engine_hint = "pass --engine onnxruntime or --engine openvino to run it as it is"
    try:
        yield
    except _QuantizedModelError as error:
        raise ModelError(f"{path}: {error}. Pass its fp32 export to `fyolo quantize`, or {engine_hint}.") from None
    except UnsupportedModelError as error:
        hint = f"If its outputs are laid out like theirs, {engine_hint}." if can_use_engine else "Use one of those."
        raise ModelError(f"{path}: {error}. {families} {hint}") from None
    except ModelError as error:
        raise ModelError(f"{path}: {error}. Copy or export the file again.") from error.__cause__
    except FyoloError:
        raise
    except Exception as error:  # NumPy, onnx and the runtimes raise many types for a graph that violates the standard
        reason = " ".join(str(error).split())[:200]
        raise ModelError(f"{path}: invalid ONNX ({reason}). Copy or export the file again.") from error


def build_model(
    file: OnnxFile, graph: SourceGraph, network: Graph, decoder: Decoder, family: str | None, omitted_task: str | None
) -> Model:
    """Return a model without weights. Its notes state what it omits or assumes."""
    names, notes = get_class_names(file.metadata), {}
    if omitted_task:
        notes["task"] = f"This is a {omitted_task} model, of which fyolo computes only the boxes."
    if names is not None and len(names) != decoder.class_count:
        notes["names"] = f"The file has {len(names)} names for {decoder.class_count} classes. Pass --names."
        names = None
    elif names is None and decoder.class_count == len(COCO):
        notes["names"] = "The file does not name its 80 classes, so they are taken to be COCO's. If not, pass --names."
        names = COCO
    preprocessing = FAMILY_PREPROCESSING[family] if family else Preprocessing()
    return Model(network, graph.imgsz, decoder, preprocessing, names, family=family, notes=notes)


def _add_head_output(graph: SourceGraph, body: BodyConverter, head: HeadMatch) -> int:
    """Return the node with the head's channels: one convolution, or the concat of a box and a class convolution."""
    parts = []
    for tensor, group in groupby(head.channels, key=lambda channels: channels.tensor):
        indices, gains = zip(*((index, each.gain) for each in group for index in each.indices), strict=True)
        if (part := body.builder.copy_filters(body.get_channel_ids(tensor)[list(indices)], np.array(gains))) is None:
            raise UnsupportedModelError(graph.producers[tensor], "a head's last convolution must not be grouped")
        parts.append(part)
    return body.builder.add_node(Concat(tuple(parts))) if len(parts) > 1 else parts[0]


@np.errstate(all="ignore")
def _run_reference(model: Model, image: Array) -> list[Array]:
    """Return the outputs for the normalized `image`. Each other tensor is freed after its last use."""
    graph, tensors = model.graph, {0: image}
    for index in range(1, len(graph)):
        tensors[index] = reference.run_node(model, index, [tensors[operand] for operand in graph[index].operands])
        for operand in set(graph[index].operands) - set(graph.output_indices):
            if max(graph.consumers[operand]) == index:
                del tensors[operand]
    return [tensors[index] for index in graph.output_indices]


def _verify_heads(graph: SourceGraph, decoder: DecoderMatch, model: Model) -> None:
    """Compare the heads with the file's on a synthetic image. `match_decoder` has already compared the decoder."""
    height, width, channel_count = shape = model.shapes[0]
    generator = np.random.default_rng(0)
    blocks = generator.integers(0, 224, (-(-height // 24), -(-width // 40), channel_count)).repeat(24, 0).repeat(40, 1)
    pixels = (blocks[:height, :width] + generator.integers(0, 32, shape)).astype(np.uint8)
    weight, bias = model.fold_batch_norm(0)
    image = (pixels / np.float32(255) @ weight[:, :, 0, 0].T + bias).transpose(2, 0, 1)
    with ThreadPoolExecutor(1) as executor:
        outputs = executor.submit(_run_reference, model, image.transpose(1, 2, 0))
        tensors = graph.compute_tensors(np.broadcast_to(image, graph.dims[graph.image]), decoder.tensors)
    for head, actual in zip(decoder.heads, outputs.result(), strict=True):
        expected = head.gather_output(tensors)
        error = abs(actual - expected).max() if actual.shape == expected.shape else np.inf
        if not error <= _TOLERANCE * abs(expected).max():
            raise UnsupportedModelError(
                graph.producers[head.channels[0].tensor],
                f"on a synthetic image, the imported network differs from this node's output by {error:.3g}",
            )
