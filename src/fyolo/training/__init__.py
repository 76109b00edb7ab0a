"""Training, which needs the `train` extra."""

import os

from fyolo.errors import require_extra

# Between ops, OpenMP's threads spin for milliseconds by default, on cores that other threads need.
# torch reads these variables once, at import. Values that the user has set take precedence.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")
os.environ.setdefault("KMP_BLOCKTIME", "0")
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages: a step streams through a gigabyte of activations

with require_extra("train"):
    import torch  # noqa: F401
