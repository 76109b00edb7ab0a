"""Layer fusion. A fusion group is a run of stages that executes a few rows at a time, so its tensors stay in cache."""

from collections.abc import Sequence

from fyolo.compiler.conv_selection import MAX_CACHED_WEIGHT_BYTES
from fyolo.compiler.kernel_selection import Stage
from fyolo.compiler.layers import Tensor

FusionGroup = Sequence[Stage]

SMALL_TENSOR_BYTES = 256 << 10  # a tensor up to this size stays in the L2 cache without fusion
_MAX_GROUP_STAGES = 12


def form_fusion_groups(stages: Sequence[Stage], thread_count: int) -> list[FusionGroup]:
    """Split `stages` into consecutive groups in which only the last tensor is read from outside the group."""
    # Threads synchronize and exchange rows after every group.
    small_tensor_bytes = SMALL_TENSOR_BYTES // min(thread_count, 2)
    last_use = {source: index for index, stage in enumerate(stages) for source in stage.layer.sources}
    groups: list[FusionGroup] = []
    start = 0
    while start < len(stages):
        stop = _find_group_end(stages, start, last_use, small_tensor_bytes)
        groups.append(stages[start:stop])
        start = stop
    return groups


def _find_group_end(stages: Sequence[Stage], start: int, last_use: dict[Tensor, int], small_tensor_bytes: int) -> int:
    stop, live_until, weight_bytes = start + 1, start, 0
    for index, stage in enumerate(stages[start : start + _MAX_GROUP_STAGES], start):
        output = stage.layer.output
        weight_bytes += stage.layer.weight_bytes
        if weight_bytes > MAX_CACHED_WEIGHT_BYTES:  # a group reads all its weights again for each row tile
            break
        if index > start and stage.is_global:  # every thread would compute all rows of the earlier stages
            break
        if live_until <= index:
            stop = index + 1
            if stage.kernel.output.row_bytes * output.shape.height <= small_tensor_bytes:
                break
        if output.region != "workspace" or stage.is_global:
            break
        live_until = max(live_until, last_use.get(output, len(stages)))
    return stop
