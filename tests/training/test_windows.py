import numpy as np
import pytest

import fyolo
from fyolo.imaging.image_io import read_image
from fyolo.model.file import load_model
from fyolo.training.windows import open_window_store
from tests.cli.runner import run_cli
from tests.training.synthetic_dataset import COLORS, make_shape_samples, write_shapes
from tests.training.test_trainer import SMALL


def test_windows_have_the_boxes_of_their_pixels_and_are_removed(tmp_path):
    samples = make_shape_samples(tmp_path, train=4, size_hw=(200, 300))
    with open_window_store(100) as add_windows:
        result = add_windows(samples)
        windows = result[len(samples) :]
        assert result[: len(samples)] == samples
        assert 0 < sum(not len(window.xyxy) for window in windows) < len(windows) / 2
        for window in windows:
            rgb = read_image(window.path)
            assert rgb.shape[:2] == window.size_hw == (100, 100)
            for (left, top, right, bottom), class_id in zip(
                window.xyxy.round().astype(int), window.class_id, strict=True
            ):
                np.testing.assert_allclose(
                    rgb[top:bottom, left:right].mean((0, 1)), [*COLORS.values()][class_id], atol=5
                )
    assert not windows[0].path.exists()


def test_a_model_keeps_its_slice_for_validation_and_fine_tuning(tmp_path):
    data = write_shapes(tmp_path / "data", train=4, val=2)
    trained = fyolo.train(data, out=tmp_path / "first", epochs=10, slice=64, **SMALL)
    model = load_model(trained.best)
    assert model.slice_size == 64 and model.aspect_ratio_range == pytest.approx((1, 4 / 3))
    default, sliced, unsliced = (
        run_cli("val", "--data", data, "--model", trained.best, "--precision", "fp32", "--json", *flags).records
        for flags in ([], ["--slice", 64], ["--slice", 0])
    )
    assert default == sliced != unsliced and default[0]["map50"] == pytest.approx(trained.map50, abs=1e-3)
    fine_tuned = fyolo.train(data, model=trained.best, out=tmp_path / "second", epochs=1, threads=1)
    assert load_model(fine_tuned.best).slice_size == 64
