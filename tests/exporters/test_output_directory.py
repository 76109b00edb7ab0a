import shutil
from itertools import count
from pathlib import Path

import pytest

from fyolo.errors import OutputError
from fyolo.exporters import output_directory
from fyolo.exporters.output_directory import MANIFEST_NAME, write_export

FIRST, SECOND = {"a.js": b"1", "b.html": b"2"}, {"a.js": b"3", "b.html": b"4"}


def read_files(path):
    return {file.name: file.read_bytes() for file in path.iterdir() if file.name != MANIFEST_NAME}


def test_an_export_overwrites_only_its_own_files(tmp_path):
    out = tmp_path / "new" / "site"
    write_export(out, FIRST)
    assert read_files(out) == FIRST
    (out / "CNAME").write_bytes(b"mine")
    write_export(out, SECOND)
    assert read_files(out) == SECOND | {"CNAME": b"mine"}


@pytest.mark.parametrize("exported_before", [False, True])
def test_a_conflicting_user_file_aborts_the_export(tmp_path, exported_before):
    if exported_before:
        write_export(tmp_path, FIRST)
    (tmp_path / "b.html").write_bytes(b"mine")
    before = read_files(tmp_path)
    with pytest.raises(OutputError, match=r"b\.html: was edited"):
        write_export(tmp_path, SECOND)
    assert read_files(tmp_path) == before


@pytest.mark.parametrize(("out", "message"), [("file", "is a file"), ("file/site", "cannot be written")])
def test_a_file_in_the_output_path_is_reported(tmp_path, out, message):
    (tmp_path / "file").write_bytes(b"mine")
    with pytest.raises(OutputError, match=message):
        write_export(tmp_path / out, FIRST)
    assert read_files(tmp_path) == {"file": b"mine"}


def test_an_interrupted_export_leaves_nothing(tmp_path, monkeypatch):
    def write_one(path, content):
        if path.name != "a.js":
            raise KeyboardInterrupt
        path.write_bytes(content)

    monkeypatch.setattr(output_directory, "write_bytes", write_one)
    with pytest.raises(KeyboardInterrupt):
        write_export(tmp_path / "site", FIRST)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("exported_before", [False, True])
def test_an_export_succeeds_after_one_that_was_killed_at_any_step(tmp_path, monkeypatch, exported_before):
    """A copy of the directory tree before each rename or deletion is what a kill at that point leaves."""
    if exported_before:
        write_export(tmp_path / "live" / "site", FIRST)
    indices = count()

    def copy_tree_before(method):
        def wrapper(*arguments, **options):
            shutil.copytree(tmp_path / "live", tmp_path / f"killed{next(indices)}")
            return method(*arguments, **options)

        return wrapper

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink"):
            patch.setattr(Path, name, copy_tree_before(getattr(Path, name)))
        write_export(tmp_path / "live" / "site", SECOND)
    third = {"a.js": b"5", "b.html": b"6"}
    assert next(indices) > len(SECOND)
    for root in tmp_path.glob("killed*"):
        contents = {path.read_bytes() for path in root.glob("site/[ab].*")}
        assert contents <= {*FIRST.values()} or contents <= {*SECOND.values()}
        write_export(root / "site", third)
        assert (read_files(root / "site"), list(root.iterdir())) == (third, [root / "site"])
