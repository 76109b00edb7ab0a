import numpy as np
import pytest

from fyolo.cli.options import ARCH_HELP
from fyolo.errors import OptionError
from fyolo.model import reference
from fyolo.model.architectures import ARCHITECTURES, build_architecture
from fyolo.model.architectures.blocks import scale_channels
from fyolo.model.architectures.weight_init import replace_classes
from fyolo.model.opening import open_model
from fyolo.model.ops import Add
from tests.random_models import make_random_model, make_random_pixels


def test_yolo_lite_has_the_papers_size():
    model = build_architecture("yolo-lite", 20, 224)
    assert (model.parameter_count, model.macs) == (572_317, 240_004_352)


@pytest.mark.parametrize(
    ("arch", "cm", "dw", "macs"),
    [("m1", 1, 1, 26_900_608), ("m1", 0.5, 4, 15_372_672), ("m2", 1, 4, 98_307_328), ("m2", 0.5, 4, 77_493_696)],
)
def test_m1_and_m2_have_the_macs_of_the_papers_tables(arch, cm, dw, macs):
    assert build_architecture(arch, 4, 224, cm=cm, dw=dw).macs == macs


@pytest.mark.parametrize(
    ("arch", "cfg", "settings"),
    [
        ("yolo-lite", "yolo-lite/tiny-yolov2-trial3-noBatch.cfg", {}),
        ("yolo-lite", "yolo-lite/tiny-yolov2-trial3.cfg", {"batch_norm": True}),
        ("tiny-yolov2", "darknet/yolov2-tiny-voc.cfg", {}),
        ("tiny-yolov3", "darknet/yolov3-tiny.cfg", {}),
        ("tiny-yolov4", "darknet/yolov4-tiny.cfg", {}),
    ],
)
def test_outputs_match_the_published_cfg(shared, arch, cfg, settings):
    published = open_model(shared / "models" / cfg, imgsz=64)
    built = build_architecture(arch, published.class_count, 64, **settings)
    assert list(built.weight_layout.values()) == list(published.weight_layout.values())
    weights = dict(zip(published.weight_layout, built.weights.values(), strict=True))
    published_with_weights = published.with_weights(weights)
    pixels = make_random_pixels(built)
    for actual, expected in zip(
        reference.forward(built, pixels), reference.forward(published_with_weights, pixels), strict=True
    ):
        np.testing.assert_array_equal(actual, expected)


def test_ssd_has_tensorflows_1917_priors_at_300():
    for arch in ("mobilenetv1-ssd", "mobilenetv2-ssd"):
        assert build_architecture(arch, 1, 300, cm=0.25).candidate_count == 1917


@pytest.mark.parametrize(
    ("channels", "cm", "tile", "expected"), [(24, 0.5, 8, 16), (16, 0.1, 8, 8), (128, 0.3, 8, 40), (24, 1, 16, 32)]
)
def test_widths_round_to_the_tile(channels, cm, tile, expected):
    assert scale_channels(channels, cm, tile) == expected


@pytest.mark.parametrize(
    ("imgsz", "stage5", "grid"),
    [
        (224, None, (7, 7)),
        (128, None, (8, 8)),
        ((208, 320), None, (13, 20)),
        (128, True, (4, 4)),
        (224, False, (14, 14)),
    ],
)
@pytest.mark.parametrize("arch", ["m1", "m2"])
def test_stage_5_defaults_from_the_smaller_dimension(arch, imgsz, stage5, grid):
    assert build_architecture(arch, 1, imgsz, stage5=stage5).shapes[-1][:2] == grid


def test_m2_has_a_residual_on_each_repeat():
    assert sum(isinstance(node, Add) for node in build_architecture("m2", 1).graph) == 4


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_an_untrained_model_of_any_shape_runs_and_detects_nothing(arch):
    model = build_architecture(arch, 3, (45, 70), grey=True)
    boxes, scores = reference.decode_heads(model, reference.forward(model, make_random_pixels(model)))
    assert np.isfinite(boxes).all()
    assert 0 < scores.max() < 0.05
    assert arch in ARCH_HELP


def test_the_seed_determines_the_weights():
    first, same, other = (build_architecture("m1", 1, seed=seed).weights["1.weight"] for seed in (1, 1, 2))
    assert (first == same).all()
    assert (first != other).all()


@pytest.mark.parametrize(
    ("arch", "settings", "message"),
    [
        ("m9", {}, "Choose from: yolo-lite"),
        ("yolo-lite", {"cm": 0.5}, "no setting 'cm'. It has: batch_norm, activation"),
        ("yolo-lite", {"activation": "gelu"}, "no activation 'gelu'"),
        ("m1", {"cm": 0}, "positive"),
        ("m1", {"cm": float("nan")}, "positive"),
    ],
)
def test_invalid_settings_are_rejected(arch, settings, message):
    with pytest.raises(OptionError, match=message):
        build_architecture(arch, 1, **settings)


def test_new_classes_keep_the_boxes_and_the_logits_of_known_ones():
    old = next(model for model in map(make_random_model, range(50)) if model.class_count == 7 and len(model.heads) == 2)
    new = replace_classes(old, [6, None, 2], seed=0)
    pixels = make_random_pixels(old)
    for before, after in zip(reference.forward(old, pixels), reference.forward(new, pixels), strict=True):
        expected = before.reshape(-1, 12)[:, [0, 1, 2, 3, 4, 11, 7]]
        np.testing.assert_allclose(after.reshape(-1, 8)[:, [0, 1, 2, 3, 4, 5, 7]], expected, atol=1e-5)
