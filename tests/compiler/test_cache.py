import errno
import os
import resource
import shutil
from dataclasses import replace

import pytest

from fyolo.compiler import cache, compiled_network, jit
from fyolo.compiler.targets import get_host_target
from fyolo.runtime.native import NativeEngine
from tests.compiler.assertions import assert_heads_match
from tests.random_models import calibrate_on_noise, make_random_model, make_random_pixels, randomize_weights

MODEL = make_random_model(3, steps=1)


@pytest.fixture
def load_compiles(tmp_path, monkeypatch):
    """Return a function that loads a model, checks its output and returns whether it missed the temporary cache."""
    monkeypatch.setenv("FYOLO_CACHE", str(tmp_path / "cache"))
    compile_objects, calls = jit.compile_objects, []
    monkeypatch.setattr(jit, "compile_objects", lambda *arguments: calls.append(1) or compile_objects(*arguments))

    def load_model(model=MODEL, target=None):
        calls.clear()
        pixels = make_random_pixels(model)
        assert_heads_match(NativeEngine(model, target or get_host_target()).forward(pixels), model, pixels, "fp32")
        return bool(calls)

    return load_model


def list_entries():
    return sorted(cache.OBJECT_CACHE.directory.iterdir())


def test_a_graph_is_compiled_once_whatever_its_weights(load_compiles):
    assert [load_compiles(), load_compiles(), load_compiles(randomize_weights(MODEL, 9))] == [True, False, False]
    assert load_compiles(replace(MODEL, imgsz=(20, 21)))


def test_a_network_is_planned_once_for_its_weights_and_calibration(tmp_path, monkeypatch):
    monkeypatch.setenv("FYOLO_CACHE", str(tmp_path))
    monkeypatch.setattr(compiled_network, "MIN_CACHED_NODE_COUNT", 0)
    model = calibrate_on_noise(MODEL)
    retrained, recalibrated = replace(model, weights=randomize_weights(MODEL, 9).weights), calibrate_on_noise(MODEL, 1)
    pixels, entry_counts = make_random_pixels(model), []
    for each, precision in [(model, "int8"), (retrained, "int8"), (recalibrated, "int8"), (model, "fp32")]:
        assert_heads_match(NativeEngine(each, get_host_target(), precision).forward(pixels), each, pixels, precision)
        entry_counts.append(len(list(cache.NETWORK_CACHE.directory.iterdir())))
    assert entry_counts == [1, 2, 3, 4]
    monkeypatch.setattr(compiled_network, "plan_network", None)
    assert_heads_match(NativeEngine(model, get_host_target(), "int8").forward(pixels), model, pixels, "int8")


def test_the_cache_is_private_under_any_umask(load_compiles):
    original = os.umask(0)
    try:
        load_compiles()
    finally:
        os.umask(original)
    assert [path.stat().st_mode & 0o777 for path in (cache.OBJECT_CACHE.directory, *list_entries())] == [0o700, 0o600]


@pytest.mark.parametrize(
    "corrupt",
    [lambda code: b"", lambda code: code[:-1], lambda code: code[:200] + bytes(64) + code[264:], lambda code: code * 2],
    ids=["empty", "truncated", "overwritten", "lengthened"],
)
def test_a_corrupt_entry_is_replaced(load_compiles, corrupt):
    load_compiles()
    (entry,) = list_entries()
    entry.write_bytes(corrupt(entry.read_bytes()))
    assert [load_compiles(), load_compiles()] == [True, False]


def test_code_for_another_cpu_is_not_run_under_the_host_entry_name(load_compiles):
    other = replace(get_host_target(), features=(*get_host_target().features, "cx16"))
    assert load_compiles(target=other)
    (foreign_entry,) = list_entries()
    assert load_compiles()
    (host_entry,) = set(list_entries()) - {foreign_entry}
    shutil.copy(foreign_entry, host_entry)
    assert load_compiles()


def test_code_of_another_version_is_not_run(load_compiles, monkeypatch):
    load_compiles()
    monkeypatch.setattr(cache, "compute_source_digest", lambda *patterns: b"other")
    assert load_compiles()
    monkeypatch.setattr(jit.llvm, "llvm_version_info", (99, 0, 0))
    assert load_compiles()


@pytest.mark.parametrize("mode", [0o620, 0o602])
def test_an_entry_that_others_can_write_is_replaced(load_compiles, mode):
    load_compiles()
    list_entries()[0].chmod(mode)
    assert [load_compiles(), load_compiles()] == [True, False]


@pytest.mark.parametrize("owner", ["current_user", "other_user"])
def test_a_shared_directory_is_neither_read_nor_written(load_compiles, owner, monkeypatch):
    load_compiles()
    before = [(entry, entry.stat().st_ino) for entry in list_entries()]
    if owner == "current_user":
        cache.OBJECT_CACHE.directory.chmod(0o777)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert load_compiles()
    assert [(entry, entry.stat().st_ino) for entry in list_entries()] == before


def test_a_read_only_cache_is_still_read(load_compiles, monkeypatch):
    def raise_read_only(*_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    load_compiles()
    monkeypatch.setattr(os, "open", raise_read_only)  # which makes new entries; permissions would not stop root
    other = replace(MODEL, imgsz=(20, 21))
    assert [load_compiles(), load_compiles(other), load_compiles(other)] == [False, True, True]


def test_a_file_at_the_cache_path_disables_caching(load_compiles, tmp_path):
    (tmp_path / "cache").write_text("mine")
    assert [load_compiles(), load_compiles()] == [True, True]
    assert (tmp_path / "cache").read_text() == "mine"


def test_a_full_disk_leaves_nothing_behind(load_compiles):
    original = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, original[1]))
    try:
        compiled = load_compiles()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original)
    assert compiled and list_entries() == []


@pytest.mark.usefixtures("load_compiles")
def test_the_oldest_entries_are_evicted(monkeypatch):
    monkeypatch.setattr(cache, "OBJECT_CACHE", replace(cache.OBJECT_CACHE, max_entry_count=2))
    for key in "abc":
        cache.get_or_build(key, key.encode)
        for entry in list_entries():
            os.utime(entry, (0, entry.stat().st_mtime - 10))
    assert len(list_entries()) == 2
    assert [cache.get_or_build(key, lambda: b"new") for key in "cba"] == [b"c", b"b", b"new"]
