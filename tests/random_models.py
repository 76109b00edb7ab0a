"""Seeded random models, with sizes that are not multiples of a vector width."""

from dataclasses import replace

import numpy as np

from fyolo.model import reference
from fyolo.model.builder import GraphBuilder
from fyolo.model.heads import BOX_FIELD_COUNT, Decoder, Head
from fyolo.model.model import Model
from fyolo.model.preprocessing import Preprocessing

ACTIVATIONS = ["linear", "relu", "relu6", "leaky", "leaky", "logistic"]
CHANNELS = [1, 2, 3, 4, 5, 8, 12, 16, 17, 24, 32, 40, 65, 96]


def randomize_weights(model, seed=0):
    rng = np.random.default_rng(seed)

    def sample_tensor(name, shape):
        if name.endswith("weight"):
            return rng.normal(0, np.sqrt(1.5 / np.prod(shape[1:])), shape)
        return rng.uniform(0.5, 1.5, shape) if name.endswith(("scale", "variance")) else rng.normal(0, 0.3, shape)

    weights = {name: sample_tensor(name, shape).astype(np.float32) for name, shape in model.weight_layout.items()}
    return replace(model, weights=weights)


def make_random_pixels(model, seed=0):
    return np.random.default_rng(seed).integers(0, 256, model.shapes[0], dtype=np.uint8)


def build_with_heads(builder, feature_maps, imgsz, classes=2, kind="yolo", seed=0, resize="stretch", **fields):
    """Return a model with random weights, and a two-anchor head on each of `feature_maps`."""
    anchors = {"yolo": ((6, 9), (20, 14)), "region": ((1, 1.5), (3, 2)), "ssd": ((0.2, 0.3), (0.5, 0.4))}[kind]
    outputs = [builder.add_output(builder.conv(x, 2 * (BOX_FIELD_COUNT + classes))) for x in feature_maps]
    decoder = Decoder(tuple(Head.from_kind(output, kind, anchors) for output in outputs), classes)
    fields.setdefault("preprocessing", Preprocessing(resize))
    return randomize_weights(Model(builder.graph, imgsz, decoder, **fields), seed)


def build_with_outputs(builder, output_nodes, imgsz, seed=0, **fields):
    """Return a calibrated model with random weights and no decoder."""
    for index in output_nodes:
        builder.add_output(index)
    return calibrate_on_noise(randomize_weights(Model(builder.graph, imgsz, **fields), seed))


def replace_box_coder(model, **fields):
    """Return `model` with these `fields` in every head's box coder."""
    return model.with_heads(tuple(replace(head, box_coder=replace(head.box_coder, **fields)) for head in model.heads))


def make_random_model(seed, steps=8):
    rng = np.random.default_rng(seed)

    def choose_from(options):
        return options[rng.integers(len(options))]

    imgsz = int(rng.integers(9, 50)), int(rng.integers(9, 70))
    g = GraphBuilder(grey=rng.random() < 0.2)

    def add_conv(x, channels, size, stride=1, **options):
        return g.conv(
            x, channels, size, stride, batch_norm=rng.random() < 0.5, activation=choose_from(ACTIVATIONS), **options
        )

    x = add_conv(0, choose_from(CHANNELS), choose_from([1, 3, 3]), choose_from([1, 2]))
    feature_maps = []
    for _ in range(steps):
        height, width, channels = g.graph.infer_shapes(imgsz)[x]
        stride = choose_from([1, 1, 2, 2, 3]) if min(height, width) > 5 else 1
        match choose_from(
            ["dense", "dense", "depthwise", "depthwise", "grouped", "pool", "add", "concat", "slice", "up"]
        ):
            case "dense":
                size = choose_from([1, 1, 2, 3, 3, 4, 5])
                x = add_conv(
                    x,
                    choose_from(CHANNELS),
                    size,
                    stride,
                    pad=choose_from([0, None]) if min(height, width) > size else None,
                )
                x = g.maxpool(x, 2, 2) if rng.random() < 0.3 else x
            case "depthwise":
                multiplier = choose_from([1, 1, 1, 2, 3, 4]) if channels < 50 else 1
                x = add_conv(x, channels * multiplier, choose_from([2, 3, 3, 5]), stride, groups=channels)
            case "grouped":
                groups = choose_from([n for n in range(1, 9) if channels % n == 0])
                x = add_conv(x, groups * choose_from([1, 3, 8, 20]), choose_from([1, 3]), stride, groups=groups)
            case "pool":
                x = g.maxpool(x, choose_from([2, 3, 5]), stride)
            case "add":
                branch = add_conv(add_conv(x, choose_from(CHANNELS), 1), channels, choose_from([1, 3]))
                x = g.add(choose_from([branch, branch, g.maxpool(branch, 3, 1)]), x, choose_from(ACTIVATIONS))
            case "concat":
                x = g.concat(add_conv(x, choose_from(CHANNELS), 3), x)
            case "slice":
                start = int(rng.integers(channels))
                x = g.slice(x, start, int(rng.integers(start, channels)) + 1)
            case "up":
                factor = choose_from([2, 2, 3])
                feature_maps.append(add_conv(x, choose_from(CHANNELS), 3, factor))
                x = g.concat(g.upsample(feature_maps[-1], factor, like=x), x)
    kind, resize = choose_from(["yolo", "region", "ssd"]), choose_from(["stretch", "letterbox"])
    return build_with_heads(g, [*feature_maps[:1], x], imgsz, choose_from([1, 2, 7]), kind, seed, resize=resize)


def calibrate_on_noise(model, seed=0):
    """Return `model` with the ranges of one image, narrowed by 5% so that some values saturate."""
    rng = np.random.default_rng(seed)
    tensors = reference.trace_tensors(model, make_random_pixels(model, seed))
    calibration = {f"{n}.range": np.float32([t.min(), t.max()]) * np.float32(0.95) for n, t in enumerate(tensors)}
    calibration |= {f"{n}.correction": rng.normal(0, 1e-3, conv.channels).astype("f") for n, conv in model.iter_convs()}
    return replace(model, calibration=calibration)
