"""Small ONNX detectors with random weights, spelled as each family's exporter spells them."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

IMGSZ = 64, 96
STRIDES = 8, 16, 32


class Net:
    """`net.Add(x, 3.0)` appends a node and returns its output. Operands that are not names become initializers."""

    def __init__(self, imgsz=IMGSZ, opset=13, seed=0, activation="silu"):
        self.imgsz, self.opset, self.activation = imgsz, opset, activation
        self.generator, self.nodes, self.initializers = np.random.default_rng(seed), [], []
        self.inputs = [helper.make_tensor_value_info("image", TensorProto.FLOAT, (1, 3, *imgsz))]

    def __getattr__(self, op):
        def add_node(*operands, output_count=1, **attributes):
            outputs = [f"t{len(self.nodes)}_{index}" for index in range(output_count)]
            inputs = list(map(self.add_operand, operands))
            self.nodes.append(helper.make_node(op, inputs, outputs, f"n{len(self.nodes)}", **attributes))
            return outputs[0] if output_count == 1 else outputs

        return add_node

    def add_operand(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.initializers.append(numpy_helper.from_array(array, f"c{len(self.initializers)}"))
        return self.initializers[-1].name

    def conv(self, x, in_channels, channels, size=1, stride=1, group=1, gain=1.0, **attributes):
        shape = channels, in_channels // group, size, size
        weight = self.generator.normal(0, gain / np.sqrt(np.prod(shape[1:])), shape)
        attributes = attributes if "auto_pad" in attributes else {"pads": [size // 2] * 4} | attributes
        return self.Conv(
            x, weight, self.generator.normal(0, 0.3, channels), strides=[stride] * 2, group=group, **attributes
        )

    def activate(self, x, name=None):
        return ACTIVATIONS[name or self.activation](self, x)

    def split(self, x, sizes, axis=1):
        if self.opset < 13:
            return self.Split(x, output_count=len(sizes), axis=axis, split=sizes)
        return self.Split(x, sizes, output_count=len(sizes), axis=axis)

    def build_pyramid(self, block=None, level_count=3, gain=1.5, half_size_image=None):
        """Return 8-channel maps from stride 8 on. `block` transforms the one at stride 4."""
        x = self.activate(self.conv(half_size_image or "image", 3, 8, 5, 2 if half_size_image else 4, gain=gain))
        x, maps = block(self, x) if block else x, []
        for _ in range(level_count):
            maps.append(x := self.activate(self.conv(x, 8, 8, 3, 2, gain=1.5)))
        return maps

    def get_grid(self, stride):
        return -(-self.imgsz[0] // stride), -(-self.imgsz[1] // stride)

    def make_cells(self, strides=STRIDES):
        """Return every cell's xy, (2, cells), and its stride."""
        cells = np.array([(x, y, s) for s in strides for y, x in np.ndindex(self.get_grid(s))], float).T
        return cells[:2], cells[2:]

    def flatten_levels(self, maps, channels):
        return self.Concat(*(self.Reshape(x, [1, channels, -1]) for x in maps), axis=2)

    def build(self, outputs, integer_outputs=(), **metadata):
        outputs = [outputs] if isinstance(outputs, str) else outputs
        values = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
        values += [helper.make_tensor_value_info(name, TensorProto.INT64, None) for name in integer_outputs]
        graph = helper.make_graph(self.nodes, "detector", self.inputs, values, self.initializers)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=8)
        helper.set_model_props(model, metadata)
        return model


ACTIVATIONS = {
    "silu": lambda net, x: net.Mul(x, net.Sigmoid(x)),
    "relu": lambda net, x: net.Relu(x),
    "relu6": lambda net, x: net.Clip(x, 0.0, 6.0),
    "leaky": lambda net, x: net.LeakyRelu(x, alpha=0.1),
    "mish": lambda net, x: net.Mul(x, net.Tanh(net.Softplus(x))),
    "hardswish": lambda net, x: net.Div(net.Mul(x, net.Clip(net.Add(x, 3.0), 0.0, 6.0)), 6.0),
    "hardswish-gate": lambda net, x: net.Mul(net.HardSigmoid(x, alpha=1 / 6), x),
}


def save_file(directory, model, **options):
    onnx.save(model, directory / "model.onnx", **options)
    return directory / "model.onnx"


def decode_dfl(net, logits, bin_count):
    """From (1, 4 * bins, cells) to (1, 4, cells)."""
    weights = net.Softmax(net.Transpose(net.Reshape(logits, [1, 4, bin_count, -1]), perm=[0, 3, 1, 2]), axis=3)
    bins = np.arange(bin_count, dtype=float).reshape(1, -1, 1, 1)
    return net.Reshape(net.Conv(net.Transpose(weights, perm=[0, 3, 2, 1]), bins), [1, 4, -1])


def predict_boxes(net, maps, class_count, bin_count, cell_offset=0.5):
    """Return the top left and bottom right corners, and the scores, each with the cells on the last axis."""
    logits = net.flatten_levels([net.conv(x, 8, 4 * bin_count) for x in maps], 4 * bin_count)
    scores = net.Sigmoid(net.flatten_levels([net.conv(x, 8, class_count) for x in maps], class_count))
    cells, strides = net.make_cells()
    before, after = net.split(decode_dfl(net, logits, bin_count) if bin_count > 1 else logits, [2, 2])
    return (
        net.Mul(net.Sub(cells + cell_offset, before), strides),
        net.Mul(net.Add(cells + cell_offset, after), strides),
        scores,
    )


def select_rows(net, boxes, scores, class_count, has_nms):
    """From (1, cells, 4) and (1, classes, cells), return the selected boxes, scores and class ids."""
    flat_scores, cell_count = net.Reshape(scores, [-1]), net.make_cells()[0].shape[1]
    if has_nms:
        indices = net.NonMaxSuppression(boxes, scores, [20], [0.5], [0.1])
        class_ids, cell_ids = net.Gather(indices, 1, axis=1), net.Gather(indices, 2, axis=1)
        best = net.Gather(flat_scores, net.Add(net.Mul(class_ids, cell_count), cell_ids))
    else:
        best, indices = net.TopK(flat_scores, [cell_count * class_count // 2], output_count=2)
        class_ids, cell_ids = net.Div(indices, cell_count), net.Mod(indices, cell_count)
    return net.Gather(boxes, cell_ids, axis=1), net.Reshape(best, [1, -1, 1]), net.Reshape(class_ids, [1, -1, 1])


def build_yolov8(net=None, block=None, class_count=3, bin_count=16, task="detect", **metadata):
    net = net or Net()
    maps = net.build_pyramid(block)
    start, end, scores = predict_boxes(net, maps, class_count, bin_count)
    fields, others = [net.Div(net.Add(start, end), 2.0), net.Sub(end, start), scores], []
    if task == "segment":
        fields.append(net.flatten_levels([net.conv(x, 8, 32) for x in maps], 32))
        upsampled = net.ConvTranspose(maps[0], net.generator.normal(size=(8, 8, 2, 2)), strides=[2, 2])
        others.append(net.activate(net.conv(upsampled, 8, 32)))
    if task == "pose":
        xy, visibility = net.split(net.flatten_levels([net.conv(x, 8, 3) for x in maps], 3), [2, 1])
        fields += [net.Mul(xy, 2.0), net.Sigmoid(visibility)]
    return net.build([net.Concat(*fields, axis=1), *others], **metadata)


def build_selecting_yolo(bin_count, has_nms, net=None, **metadata):
    """YOLOv10 and YOLO26, or an export with NMS."""
    net = net or Net()
    start, end, scores = predict_boxes(net, net.build_pyramid(), 4, bin_count)
    boxes, best, class_ids = select_rows(
        net, net.Transpose(net.Concat(start, end, axis=1), perm=[0, 2, 1]), scores, 4, has_nms
    )
    return net.build(net.Concat(boxes, best, net.Cast(class_ids, to=TensorProto.FLOAT), axis=2), **metadata)


def build_yolov5(net=None, class_count=2, mask_count=0):
    net, size, rows = net or Net(opset=12), 5 + class_count + mask_count, []
    stem = net.activate(net.conv("image", 3, 3, 6, 2, pads=[2] * 4))
    for stride, x in zip(STRIDES, net.build_pyramid(half_size_image=stem), strict=True):
        grid, anchors = net.get_grid(stride), np.array([[1.25, 1.5], [2.0, 3.75], [4.0, 2.5]]) * stride
        fields = net.Transpose(net.Reshape(net.conv(x, 8, 3 * size), [1, 3, size, *grid]), perm=[0, 1, 3, 4, 2])
        xy, wh, scores, *masks = net.split(fields, [2, 2, 1 + class_count, mask_count][: 3 + bool(mask_count)], axis=4)
        cells = np.stack(np.indices(grid)[::-1], -1) - 0.5
        xy = net.Mul(net.Add(net.Mul(net.Sigmoid(xy), 2.0), cells), float(stride))
        wh = net.Mul(net.Pow(net.Mul(net.Sigmoid(wh), 2.0), 2.0), anchors[:, None, None])
        rows.append(net.Reshape(net.Concat(xy, wh, net.Sigmoid(scores), *masks, axis=4), [1, -1, size]))
    return net.build(net.Concat(*rows, axis=1))


def build_yolox(class_count=1):
    net = Net(opset=11)
    levels = [
        net.Concat(net.conv(x, 8, 4), net.Sigmoid(net.conv(x, 8, 1)), net.Sigmoid(net.conv(x, 8, class_count)), axis=1)
        for x in net.build_pyramid(gain=0.01)
    ]
    return net.build(net.Transpose(net.flatten_levels(levels, 5 + class_count), perm=[0, 2, 1]))


def build_nanodet(level_count=4, activation="leaky"):
    """The last level's cells extend past the input."""
    net, levels = Net(opset=11, activation=activation), []
    for x in net.build_pyramid(level_count=level_count):
        logits, distributions = net.split(net.conv(x, 8, 32 + 32), [32, 32])
        levels.append(net.Concat(net.Sigmoid(logits), distributions, axis=1))
    return net.build(net.Transpose(net.flatten_levels(levels, 64), perm=[0, 2, 1]))


def build_picodet():
    """The second version, without its postprocessing."""
    net = Net(opset=11, activation="hardswish")
    maps = net.build_pyramid(level_count=4)
    scores = [net.Sqrt(net.Mul(net.Sigmoid(net.conv(x, 8, 5)), net.Sigmoid(net.conv(x, 8, 1)))) for x in maps]
    outputs = [net.Reshape(x, [1, 5, -1]) for x in scores] + [
        net.Reshape(net.conv(x, 8, 32), [1, 32, -1]) for x in maps
    ]
    return net.build([net.Transpose(x, perm=[0, 2, 1]) for x in outputs])


def build_rtmdet(is_logarithmic=False):
    net = Net(opset=11)
    maps, (cells, strides) = net.build_pyramid(), net.make_cells()
    distances = [net.Exp(net.conv(x, 8, 4)) if is_logarithmic else net.conv(x, 8, 4) for x in maps]
    distances = net.flatten_levels([net.Mul(x, float(s)) for x, s in zip(distances, STRIDES, strict=True)], 4)
    boxes = net.Add(np.tile(cells * strides, (2, 1)), net.Mul(distances, np.array([[-1.0], [-1], [1], [1]])))
    scores = net.Sigmoid(net.flatten_levels([net.conv(x, 8, 2) for x in maps], 2))
    boxes, best, class_ids = select_rows(net, net.Transpose(boxes, perm=[0, 2, 1]), scores, 2, has_nms=True)
    return net.build(net.Concat(boxes, best, axis=2), [net.Reshape(class_ids, [1, -1])])
