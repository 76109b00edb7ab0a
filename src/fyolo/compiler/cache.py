"""On-disk caches of object files and of complete networks, so that each model is compiled once."""

from collections.abc import Callable

from fyolo.files import FileCache, compute_source_digest

OBJECT_CACHE = FileCache("compiled", ".o", max_entry_count=500)
NETWORK_CACHE = FileCache("networks", ".bin", max_entry_count=20)


def get_or_build(key: str, build: Callable[[], bytes], file_cache: FileCache | None = None) -> bytes:
    """Return the cached content for `key` and the current compiler source. On a miss, call `build` and cache it."""
    source_digest = compute_source_digest("compiler/**/*.py", "model/*.py")  # kernels call the model's formulas
    return (file_cache or OBJECT_CACHE).get_or_build(source_digest + key.encode(), build)
