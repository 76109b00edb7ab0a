from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from fyolo.model.architectures import build_architecture
from fyolo.model.preprocessing import Preprocessing
from fyolo.training.augment import Augmenter, ImageLabels, has_sided_classes
from fyolo.training.dataloader import DataLoader, Geometry, count_repeats, get_targets
from fyolo.training.image_cache import ImageCache
from tests.training.synthetic_dataset import CPU, make_shape_samples


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return make_shape_samples(tmp_path_factory.mktemp("shapes"), train=10)


def create_loader(model, samples, context=CPU, **options):
    return DataLoader(model, samples, context, **{"batch_size": 5, "flip": True, "cache_gb": 1} | options)


def create_labels(*class_ids):
    return ImageLabels(np.array([[0.4, 0.4, 0.6, 0.6, class_id] for class_id in class_ids], np.float32).reshape(-1, 5))


@pytest.mark.parametrize("mosaic_fraction", [0, 1])
@pytest.mark.parametrize("resize", ["stretch", "letterbox"])
@pytest.mark.parametrize("imgsz", [(96, 96), (65, 131)])
def test_boxes_follow_their_pixels(samples, imgsz, resize, mosaic_fraction):
    loader = create_loader(replace(build_architecture("m1", 2, imgsz), preprocessing=Preprocessing(resize)), samples)
    get_geometry = partial(Geometry, mosaic_fraction)
    boxed_count = colored_count = 0
    for images, targets in (batch for epoch in range(5) for batch in loader.iter_epoch(0, epoch, get_geometry)):
        assert images.shape == (5, 3, *imgsz)
        assert 0 <= images.min() < images.max() <= 1
        redness = (images[:, 0] - images[:, 1]) / (images[:, 0] + images[:, 1])
        colored_count += int((redness.abs() > 0.3).sum())
        for image_index, class_id, xyxy in zip(*targets[:3], strict=True):
            left, top, right, bottom = (xyxy * torch.tensor(imgsz[::-1] * 2)).round().int()
            has_color = redness[image_index, top:bottom, left:right] * (1 - 2 * class_id) > 0.3
            assert has_color[2:-2, 2:-2].all()
            boxed_count += int(has_color.sum())
    assert boxed_count > 0.85 * colored_count  # the rest are below MIN_VISIBLE_FRACTION


def test_label_coverage_follows_the_mosaic_tiles(samples):
    is_labeled = np.eye(2, dtype=bool)[[sample.class_id[0] for sample in samples]]
    loader = create_loader(build_architecture("m1", 2, 96), samples, is_labeled=is_labeled)
    for _, targets in loader.iter_epoch(0, 0, partial(Geometry, 1)):
        centers = (targets.xyxy[:, :2] + targets.xyxy[:, 2:]) / 2
        is_right, is_lower = (centers > targets.coverage.split_xy[targets.image_index]).long().T
        assert len(centers)
        assert targets.coverage.is_labeled[targets.image_index, is_right + 2 * is_lower, targets.class_id].all()


@pytest.mark.parametrize("flip", [True, False])
def test_images_are_mirrored_only_with_flip(flip):
    canvases = torch.full((33, 49, 49, 3), 255, dtype=torch.uint8)
    labels = [ImageLabels(np.array([[0.4, 0.4, 0.5, 0.6, 0], [0.5, 0.4, 0.6, 0.6, 1]], np.float32))] * 32
    images, targets = Augmenter(CPU, 1, flip)(canvases, labels, (32, 32), 0, np.random.default_rng(0))
    assert images.shape == (32, 1, 32, 32)
    assert (targets.xyxy[::2, 0] > targets.xyxy[1::2, 0]).any() == flip


@pytest.mark.parametrize("dark_fraction", [0, 0.4])
def test_low_light_darkens_and_desaturates_its_fraction_of_images(dark_fraction):
    canvases = torch.tensor([250, 150, 150], dtype=torch.uint8).repeat(401, 9, 9, 1)
    augmenter = Augmenter(CPU, 3, True, dark_fraction)
    images, _ = augmenter(canvases, [create_labels(0)] * 400, (8, 8), 0, np.random.default_rng(0))
    is_dark = images.amax((1, 2, 3)) < 0.3
    is_gray = ~is_dark & ((images[:, 0] - images[:, 2]).abs().amax((1, 2)) < 1e-5)
    assert is_dark.float().mean() == pytest.approx(0.9 * dark_fraction, abs=0.08 * bool(dark_fraction))
    assert is_gray.sum() / (~is_dark).sum() == pytest.approx(dark_fraction / 2, abs=0.08 * bool(dark_fraction))


def test_images_of_rare_classes_are_repeated():
    labels = [create_labels(0)] * 990 + [create_labels(0, 1)] * 8 + [create_labels(2), create_labels()]
    assert count_repeats(labels).tolist() == [1] * 990 + [2] * 8 + [3, 1]


@pytest.mark.parametrize(("cache_gb", "cached_count"), [(0, 0), (3.5 * 97 * 97 * 3 / 1e9, 3)])
def test_the_cache_limit_does_not_change_batches(samples, cache_gb, cached_count):
    model = build_architecture("m1", 2, 64)
    limited, unlimited = (create_loader(model, samples, batch_size=4, cache_gb=gb) for gb in (cache_gb, 1))
    for epoch in range(2):
        actual, expected = (list(each.iter_epoch(0, epoch, partial(Geometry, 0.5))) for each in (limited, unlimited))
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert (len(limited.cache.canvases), len(unlimited.cache.canvases)) == (cached_count, 10)


def test_an_epoch_can_start_at_any_step(samples):
    loader = create_loader(build_architecture("m1", 2, 96), samples, batch_size=2, dark_fraction=0.5)
    iter_epoch = partial(loader.iter_epoch, 0, 1, partial(Geometry, 0.5, (0.5, 1.5)))
    torch.testing.assert_close(list(iter_epoch(first_step=3)), list(iter_epoch())[3:], rtol=0, atol=0)


def test_processes_partition_an_epoch(samples, monkeypatch):
    requested, iter_batches = [], ImageCache.iter_batches
    monkeypatch.setattr(
        ImageCache, "iter_batches", lambda cache, rows: requested.append(rows[:, :-1]) or iter_batches(cache, rows)
    )
    for rank in range(2):
        context = replace(CPU, rank=rank, world_size=2)
        list(create_loader(build_architecture("m1", 2, 32), samples, context, batch_size=10).iter_epoch(0, 1))
    assert sorted(np.ravel(requested)) == list(range(10))


@pytest.mark.parametrize("flag", ["crowd", "difficult"])
def test_crowds_and_difficult_objects_are_not_targets(samples, flag):
    assert len(get_targets(samples[0], (32, 32), "stretch")) == 1
    assert len(get_targets(replace(samples[0], **{flag: np.array([True])}), (32, 32), "stretch")) == 0


def test_the_padding_has_the_fill_of_the_model(samples):
    model = replace(build_architecture("m1", 2, 64), preprocessing=Preprocessing("letterbox", fill=7))
    [canvas] = next(create_loader(model, samples).cache.iter_batches(np.array([[0]])))
    assert (canvas[0] == 7).all() and (canvas[:, -1] == 7).all()


@pytest.mark.parametrize(
    ("name", "expected"),
    [("turn_left", True), ("rightHand", True), ("KEEP-LEFT", True), ("copyright leftovers", False)],
)
def test_class_names_with_a_side_are_recognized(name, expected):
    assert has_sided_classes(["ball", name]) == expected
