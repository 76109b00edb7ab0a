"""OpenVINO and ONNX Runtime on a detector's original ONNX file, in fp32 and with each runtime's own quantizer."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import onnx

from benchmarks.suite.baselines import openvino as openvino_baseline
from benchmarks.suite.cases import IMAGE_FILES, Case, Directories
from benchmarks.suite.imported import FAMILIES, Family
from fyolo.files import atomic_write
from fyolo.imaging.image_io import read_image
from fyolo.model.math_ops import Array
from fyolo.model.model import Pixels
from fyolo.runtime.engines.onnxruntime import create_session
from fyolo.runtime.engines.openvino import openvino

Network = Callable[[Pixels], Sequence[Array]]  # from the resized frame to the file's outputs


@dataclass(frozen=True)
class OriginalFile:
    path: Path
    family: Family
    size: int
    cache_directory: Path

    @classmethod
    def from_case(cls, case: Case, directories: Directories) -> OriginalFile:
        cache_directory = case.get_model_path(directories).parent
        return cls(directories.published / case.source, FAMILIES[case.source], int(case.imgsz), cache_directory)

    def prepare_cache(self, baselines: Sequence[str]) -> None:
        if "openvino" in baselines:
            self._quantize_for_openvino()
        if "onnxruntime" in baselines:
            self.quantize_for_onnxruntime()

    def load_networks(self, baselines: Sequence[str]) -> Iterator[tuple[str, Network]]:
        """Yield the label and the network of each precision of `baselines`."""
        if "openvino" in baselines:
            has_bfloat16 = "bf16" in openvino_baseline.PRECISIONS
            for bfloat16 in (False, True) if has_bfloat16 else (False,):
                yield f"OpenVINO {'bf16' if bfloat16 else 'fp32'}", _load_openvino(self._read_for_openvino(), bfloat16)
                yield f"OpenVINO nncf{' + bf16' * bfloat16}", _load_openvino(self._quantize_for_openvino(), bfloat16)
        if "onnxruntime" in baselines:
            yield "ONNX Runtime fp32", self._load_onnxruntime(self.fix_input_shape())
            yield "ONNX Runtime int8", self._load_onnxruntime(self.quantize_for_onnxruntime())

    def fix_input_shape(self) -> Path:
        """Return the file with a constant input shape and constant weights, which lets a runtime fold more nodes."""
        if not (path := self.cache_directory / "fixed.onnx").exists():
            proto = onnx.load(self.path)
            del proto.graph.input[1:]  # old exporters list the weights too
            dimensions = proto.graph.input[0].type.tensor_type.shape.dim
            for dimension, length in zip(dimensions, (1, 3, self.size, self.size), strict=True):
                dimension.dim_value = length
            with atomic_write(path) as temporary_path:
                temporary_path.write_bytes(proto.SerializeToString())
        return path

    def quantize_for_onnxruntime(self) -> Path:
        """Return the file in INT8. The decoder stays in floats, because boxes and scores cannot share one range."""
        if not (path := self.cache_directory / "onnxruntime-int8.onnx").exists():
            from onnxruntime import quantization

            folded_path = self.cache_directory / "folded.onnx"
            quantization.quant_pre_process(self.fix_input_shape(), folded_path, skip_symbolic_shape=True)
            graph = onnx.load(folded_path).graph
            feeds = ({graph.input[0].name: self.family.normalize_pixels(image)} for image in self._load_images())
            logging.getLogger().setLevel(logging.ERROR)  # it warns on the root logger
            with atomic_write(path) as temporary_path:
                quantization.quantize_static(
                    folded_path,
                    temporary_path,
                    SimpleNamespace(get_next=partial(next, feeds, None)),
                    activation_type=quantization.QuantType.QUInt8,
                    nodes_to_exclude=_find_decoder_nodes(graph),
                )
        return path

    def _load_images(self) -> list[Pixels]:
        return [self.family.resize_frame(read_image(file)[..., ::-1].copy(), self.size) for file in IMAGE_FILES]

    def _read_for_openvino(self) -> Any:
        """Return the network with its normalization included, so that it takes NHWC bytes."""
        network = openvino.Core().read_model(self.path)
        network.reshape([1, 3, self.size, self.size])
        steps = openvino.preprocess.PrePostProcessor(network)
        image = steps.input()
        image.tensor().set_element_type(openvino.Type.u8).set_layout(openvino.Layout("NHWC"))
        image.model().set_layout(openvino.Layout("NCHW"))
        image.preprocess().convert_element_type(openvino.Type.f32).mean(self.family.mean).scale(self.family.std)
        return steps.build()

    def _quantize_for_openvino(self) -> Any:
        if not (path := self.cache_directory / "nncf.xml").exists():
            openvino_baseline.quantize_with_nncf(self._read_for_openvino(), self._load_images(), "mixed", path)
        return openvino.Core().read_model(path)

    def _load_onnxruntime(self, path: Path) -> Network:
        session = create_session(path.read_bytes())
        name = session.get_inputs()[0].name
        return lambda pixels: session.run(None, {name: self.family.normalize_pixels(pixels)})


def _load_openvino(network: Any, bfloat16: bool) -> Network:
    request = openvino_baseline.compile_network(network, bfloat16).create_infer_request()
    return lambda pixels: request.infer(pixels[None], share_inputs=True, share_outputs=True).to_tuple()


def _find_decoder_nodes(graph: onnx.GraphProto) -> list[str]:
    """Return the names of the nodes that no convolution with more than one filter depends on."""
    filter_counts = {tensor.name: tensor.dims[0] for tensor in graph.initializer if tensor.dims}
    required_tensors, names = set[str](), []
    for node in reversed(graph.node):
        is_layer = node.op_type == "Conv" and filter_counts.get(node.input[1]) != 1  # DFL is one filter
        if is_layer or required_tensors.intersection(node.output):
            required_tensors.update(node.input)
        else:
            names.append(node.name)
    return names
