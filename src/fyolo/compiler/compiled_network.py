"""Compile a model's network for this process, with a cache of the complete result.

The object cache saves code generation for any weights. Quantizing, selecting kernels and packing weights still take
some tenths of a second for a deep model, which this cache saves when the weights are the same too.
"""

import hashlib
import marshal
from typing import NamedTuple

from fyolo.compiler import cache, jit
from fyolo.compiler.driver import plan_network
from fyolo.compiler.layers import Precision
from fyolo.compiler.targets import Target
from fyolo.model.model import Model

MIN_CACHED_NODE_COUNT = 50  # a smaller graph is planned quickly
_MAX_CACHED_PARAMETER_COUNT = 10_000_000  # limits the size of an entry


class CompiledNetwork(NamedTuple):
    """The object files of a `NetworkProgram` that skips rows, and what a caller needs to run it."""

    objects: list[bytes]
    constants: bytes
    workspace_bytes: int
    sync_bytes: int
    gated_indices: tuple[int, ...]  # see `HeadsLayout`


def compile_network(model: Model, target: Target, precision: Precision, thread_count: int) -> CompiledNetwork:
    def build_network() -> CompiledNetwork:
        plan = plan_network(model, target, precision, thread_count, skip_rows=True)
        return CompiledNetwork(
            jit.compile_program(plan.program),
            plan.constants.bytes.tobytes(),
            plan.workspace_bytes,
            plan.program.sync_bytes,
            plan.heads_layout.gated_indices,
        )

    is_deep = len(model.graph) >= MIN_CACHED_NODE_COUNT
    if not (is_deep and model.decoder and model.parameter_count <= _MAX_CACHED_PARAMETER_COUNT):
        return build_network()
    key = f"{jit.describe_toolchain()} {target!r} {precision} {thread_count} {model!r} {_hash_tensors(model)}"
    entry = cache.get_or_build(key, lambda: marshal.dumps(tuple(build_network())), cache.NETWORK_CACHE)
    return CompiledNetwork(*marshal.loads(entry))


def _hash_tensors(model: Model) -> str:
    """Return a digest of the weights and the calibration, which `repr(model)` omits."""
    digest = hashlib.sha256()
    for tensors in (model.require_weights(), model.calibration or {}):
        for name in sorted(tensors):
            digest.update(name.encode() + tensors[name].tobytes())
    return digest.hexdigest()
