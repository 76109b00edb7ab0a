import shutil

import pytest

from fyolo.errors import FyoloError, ModelError
from fyolo.model.opening import open_model
from fyolo.study.search_space import PRESETS, deduplicate_variants, get_titles, parse_variants
from tests.model.darknet.factories import REGION, YOLO, write_cfg


def parse_variant(text, *sizes):
    [variant] = parse_variants(str(text), sizes)
    return variant


def test_equivalent_settings_give_equal_variants():
    assert parse_variant(" m1  dw=4 cm=.50 tile=8 ") == parse_variant("m1 cm=0.5 dw=4", "224x224")
    assert parse_variant("m1 cm=0.5 dw=4").build_untrained(4).macs == 15_372_672
    assert parse_variant("yolo-lite batch-norm=yes grey=1", "96x128").slug == "yolo-lite-batch_normtrue-greytrue-96x128"


def test_long_settings_give_short_unique_slugs():
    first, second = (parse_variant(f"m1 backbone={'deep/' * 80}{suffix}") for suffix in "ab")
    assert first.slug != second.slug and len(first.slug) < 100
    assert first.build_untrained(2).macs == parse_variant("m1").build_untrained(2).macs


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("m9", "Unknown architecture or model 'm9'"),
        ("m1 0.5", "as in 'm1 cm=0.5 dw=4'"),
        ("", "Unknown architecture"),
        ("m1 width=2", "no setting 'width'. Choose from: cm, dw"),
        ("m1 dw=1.5", "dw=1.5.*integer"),
        ("m1 cm=", "cm=.*number"),
        ("m1 cm=nan", "positive"),
        ("yolo-lite activation=gelu", "activation=gelu.*relu6"),
        ("missing.cfg", "missing.cfg: No such file"),
    ],
)
def test_invalid_variant_is_rejected(text, expected_message):
    with pytest.raises(FyoloError, match=expected_message):
        parse_variant(text).build_untrained(None)


def test_file_variant_is_identified_by_content(tmp_path):
    for name in ("a b=c", "copy", "other"):
        (tmp_path / name).mkdir()
    cfg = write_cfg(tmp_path / "a b=c", YOLO)
    variants = deduplicate_variants(
        map(parse_variant, (cfg, shutil.copy(cfg, tmp_path / "copy"), write_cfg(tmp_path / "other", REGION)))
    )
    assert len(set(get_titles(variants).values())) == len(variants) == 2

    variant = parse_variant(f"{cfg} names=cat,dog")
    assert (variant.imgsz, variant.load_model().names) == ((16, 24), ("cat", "dog"))
    assert (variant.build_untrained(None).class_count, variant.build_untrained(7).class_count) == (2, 7)
    with pytest.raises(FyoloError, match="Omit 'cm'"):
        parse_variant(f"{cfg} cm=2")
    write_cfg(cfg.parent, REGION)
    with pytest.raises(ModelError, match="has changed"):
        variant.load_model()


@pytest.mark.parametrize(("preset", "expected_count"), [("yolo-lite", 9), ("faster-yolo-lite", 22)])
def test_paper_preset_variant_counts(preset, expected_count):
    variants = (variant for text, sizes in PRESETS[preset].items() for variant in parse_variants(text, sizes))
    assert len(deduplicate_variants(variants)) == expected_count


@pytest.mark.parametrize(
    ("text", "size", "trial"),
    [
        ("tiny-yolov2", 208, "2"),
        ("yolo-lite batch_norm=true", 224, "3"),
        ("yolo-lite", 224, "3-noBatch"),
        ("yolo-lite", 300, "9"),
        ("yolo-lite", 416, "10"),
    ],
)
def test_yolo_lite_preset_matches_the_published_trials(shared, text, size, trial):
    assert size in PRESETS["yolo-lite"][text]
    actual = parse_variant(text, size).build_untrained(20)
    expected = open_model(shared / f"models/yolo-lite/tiny-yolov2-trial{trial}.cfg")
    assert (actual.macs, actual.parameter_count) == (expected.macs, expected.parameter_count)
