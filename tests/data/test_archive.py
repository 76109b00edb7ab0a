import zipfile

import pytest

from fyolo.data import open_dataset
from fyolo.errors import DataError
from tests.data.factories import DOG, ROW, list_objects, make_image

FILES = {"set/images/é.jpg": make_image(), "set/labels/é.txt": ROW, "set/classes.txt": "cat\ndog"}


@pytest.fixture
def write_archive(tmp_path, monkeypatch):
    monkeypatch.setenv("FYOLO_CACHE", str(tmp_path / "cache"))

    def write(files):
        with zipfile.ZipFile(tmp_path / "set.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        return tmp_path / "set.zip"

    return write


@pytest.mark.parametrize("separator", "/\\")
def test_an_archive_is_extracted_into_the_cache(write_archive, tmp_path, separator):
    file = write_archive({name.replace("/", separator): content for name, content in FILES.items()})
    content = file.read_bytes()
    assert list_objects(open_dataset(file)) == [("dog", DOG)]
    assert (file.read_bytes(), {path.name for path in tmp_path.iterdir()}) == (content, {"set.zip", "cache"})


def test_the_cache_is_reused_until_it_is_incomplete_or_the_archive_changes(write_archive):
    file = write_archive(FILES)
    image = open_dataset(file).split()[0].path
    modified_time = image.stat().st_mtime_ns
    assert open_dataset(file).split()[0].path.stat().st_mtime_ns == modified_time
    image.unlink()
    assert list_objects(open_dataset(file)) == [("dog", DOG)]
    assert list_objects(open_dataset(write_archive(FILES | {"set/classes.txt": "cat\nfox"}))) == [("fox", DOG)]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (FILES | {"../outside.txt": ""}, "outside the archive"),
        (FILES | {"set\\classes.txt": ""}, "repeated"),
        (FILES | {"zeros": bytes(1 << 22)}, "exceed the limit"),
        ({}, "empty"),
    ],
)
def test_invalid_archives_are_rejected_before_extraction(write_archive, tmp_path, monkeypatch, files, message):
    monkeypatch.setattr("fyolo.data.archive.MIN_RATIO_CHECK_BYTES", 1 << 20)
    with pytest.raises(DataError, match=rf"set\.zip: .*{message}"):
        open_dataset(write_archive(files))
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("corrupt", [lambda data: data[:-100], lambda data: data[:300] + bytes(50) + data[350:]])
def test_a_corrupt_archive_leaves_nothing_behind(write_archive, tmp_path, corrupt):
    file = write_archive(FILES)
    file.write_bytes(corrupt(file.read_bytes()))
    with pytest.raises(DataError, match="cannot be extracted"):
        open_dataset(file)
    assert not list(tmp_path.glob("cache/datasets/*"))
