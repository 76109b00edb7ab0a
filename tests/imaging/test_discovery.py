import pytest

from fyolo.errors import ImageError
from fyolo.imaging.discovery import find_images

IMAGES = ["A.JPG", "frame2.png", "frame10.png", "é 1.webp", "day2/b.jpeg", "day10/a.jpg"]
IGNORED_FILES = [
    ".DS_Store",
    "._A.JPG",
    "Thumbs.db",
    "A.txt",
    "__MACOSX/b.jpg",
    ".cache/c.jpg",
    "@eaDir/A.JPG/thumb.jpg",
]


def test_images_are_found_in_natural_order_and_nothing_else(tmp_path):
    for name in IMAGES + IGNORED_FILES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert find_images(tmp_path) == [tmp_path / name for name in IMAGES]


def test_symlinks_are_followed_but_cycles_are_not(tmp_path):
    for name in "images", "elsewhere":
        (tmp_path / name).mkdir()
    (tmp_path / "elsewhere/a.jpg").touch()
    (tmp_path / "images/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "images")
    assert find_images(tmp_path / "images") == [tmp_path / "images/linked/a.jpg"]


def test_a_missing_directory_is_named(tmp_path):
    with pytest.raises(ImageError, match="gone: No such file"):
        find_images(tmp_path / "gone")
