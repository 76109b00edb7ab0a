"""The importer, the reference and the native engine against Darknet."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from skimage.data import astronaut
from skimage.transform import resize

import fyolo
from fyolo.model import reference
from fyolo.model.opening import open_model
from fyolo.runtime.engines.onnxruntime import create_session
from tests.model.darknet.factories import REGION, YOLO, write_cfg, write_weights
from tests.model.darknet.oracle import LIBRARY, run_darknet
from tests.random_models import make_random_pixels, randomize_weights

needs_darknet = pytest.mark.skipif(not LIBRARY.exists(), reason="Debian's darknet package is not installed")

CONV = "[conv] filters=8 size=3 pad=1 batch_normalize=1 activation=leaky"
LAYERS = {
    "even kernels": f"[conv] filters=5 size=2 pad=1 activation=relu [conv] filters=7 size=4 stride=2 pad=1 {REGION}",
    "padding": f"[conv] filters=6 size=5 padding=1 [conv] filters=3 size=3 pad=1 padding=2 [conv] size=3 {YOLO}",
    "pools": f"{CONV} [maxpool] size=2 [maxpool] size=3 stride=2 [max] stride=2 [maxpool] size=4 padding=1 {REGION}",
    "negative pools": f"[conv] filters=9 activation=linear [maxpool] size=5 [maxpool] size=4 stride=4 {YOLO}",
    "groups": f"{CONV} {CONV} groups=8 stride=2 [conv] filters=6 size=3 groups=2 [dropout] probability=.5 {REGION}",
    "shortcuts": f"{CONV} {CONV} [dropout] [shortcut] from=-3 {CONV} [shortcut] from=0 activation=leaky {YOLO}",
    "unequal shortcuts": f"""{CONV} [conv] filters=5 [shortcut] from=0 [conv] filters=11 activation=linear
        [shortcut] from=0 activation=leaky [conv] filters=12 [shortcut] from=-2 {YOLO}""",
    "reorg": f"[conv] filters=18 activation=linear [reorg] stride=3 {REGION}",
    "two heads": f"""{CONV} [maxpool] size=3 stride=3 {CONV} {YOLO} [route] layers=-3 [upsample] stride=3
        [route] layers=-1,0 [upsample] {YOLO}""",
}


def load_test_image(model):
    return resize(astronaut(), model.imgsz, preserve_range=True, anti_aliasing=False).astype(np.uint8)


def apply_darknet_activations(raw, head):
    """Darknet's last layer is channels first, and has activated everything but the sizes."""
    fields = raw.transpose(2, 0, 1).reshape(len(head.anchors), -1, raw.shape[0] * raw.shape[1])
    classes = softmax(fields[:, 5:], 1) if head.kind == "region" else expit(fields[:, 5:])
    return np.hstack([expit(fields[:, :2]), fields[:, 2:4], expit(fields[:, 4:5]), classes]).ravel()


def assert_matches_darknet(cfg, pixels, directory, tolerance):
    model = open_model(cfg)
    output, boxes, scores = run_darknet(cfg, cfg.with_suffix(".weights"), pixels, model.class_count, directory)
    if model.heads[0].kind == "region":  # Darknet lists these by anchor first
        order = np.arange(len(boxes)).reshape(len(model.heads[0].anchors), -1).T.ravel()
        boxes, scores = boxes[order], scores[order]
    for heads in reference.forward(model, pixels), fyolo.load(cfg).forward(pixels):
        np.testing.assert_allclose(apply_darknet_activations(heads[-1], model.heads[-1]), output, atol=tolerance)
        xyxy, actual_scores = reference.decode_heads(model, heads)
        low, high = np.split(xyxy, 2, axis=1)
        np.testing.assert_allclose(np.hstack([(low + high) / 2, high - low]), boxes, rtol=tolerance, atol=tolerance)
        np.testing.assert_allclose(actual_scores, scores, atol=tolerance)


# Darknet adds batch norm's epsilon outside the root, which shows where the variances are small.
@needs_darknet
@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("tiny-yolov2-trial3-noBatch", 1e-4),
        ("coco", 1e-4),
        ("tiny-yolov2-trial9", 1e-4),
        ("tiny-yolov2-trial3", 1e-2),
        ("tiny-yolov2-trial5", 1e-2),
    ],
)
def test_published_weights_match_darknet(shared, tmp_path, name, tolerance):
    cfg = shared / "models" / "yolo-lite" / f"{name}.cfg"
    assert_matches_darknet(cfg, load_test_image(open_model(cfg)), tmp_path, tolerance)


@needs_darknet
@pytest.mark.parametrize("net", ["height=21 width=33 channels=3", "height=30 width=27 channels=1"])
@pytest.mark.parametrize("layers", LAYERS)
def test_random_weights_match_darknet(tmp_path, layers, net):
    cfg = write_cfg(tmp_path, LAYERS[layers], net)
    model = randomize_weights(open_model(cfg))
    write_weights(cfg.with_suffix(".weights"), model)
    assert_matches_darknet(cfg, make_random_pixels(model), tmp_path, 1e-4)


@needs_darknet
def test_yolov2s_passthrough_matches_darknet(tmp_path):
    layers = f"{CONV} [maxpool] stride=2 {CONV} [route] layers=0 [reorg] stride=2 [route] layers=-1,-3 {REGION}"
    cfg = write_cfg(tmp_path, layers, "height=26 width=22 channels=3")
    model = randomize_weights(open_model(cfg))
    write_weights(cfg.with_suffix(".weights"), model)
    assert_matches_darknet(cfg, make_random_pixels(model), tmp_path, 1e-4)


def test_yolo_fastest_agrees_with_a_separate_conversion(shared):
    model = open_model(shared / "models/darknet/yolo-fastest-voc.cfg")
    session = create_session((shared / "models/rivals/yolo-fastest-voc.onnx").read_bytes())
    pixels = load_test_image(model)
    expected_heads = session.run(
        None, {session.get_inputs()[0].name: pixels.transpose(2, 0, 1)[None] / np.float32(255)}
    )
    for actual, head in zip(reference.forward(model, pixels), expected_heads, strict=True):
        np.testing.assert_allclose(actual, head[0].transpose(1, 2, 0), atol=1e-3)
