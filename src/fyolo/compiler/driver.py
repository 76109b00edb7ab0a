"""Compiler driver: lowering, kernel selection, fusion, scheduling and memory planning."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fyolo.compiler.fusion import FusionGroup, form_fusion_groups
from fyolo.compiler.heads_layout import HeadsLayout
from fyolo.compiler.kernel_selection import Stage, select_kernels
from fyolo.compiler.kernels.base import ChannelPartition, Kernel
from fyolo.compiler.kernels.epilogue import get_stored_zero_point
from fyolo.compiler.layers import Layer, Precision, Tensor
from fyolo.compiler.layout import View
from fyolo.compiler.memory import AlignedBuffer, Buffer, ConstantPool, assign_offsets
from fyolo.compiler.passes import lower_model
from fyolo.compiler.program import NetworkProgram, Step
from fyolo.compiler.row_skipping import SCALAR_VIEW, RowSkipping
from fyolo.compiler.schedule import Call, RowBuffer, ThreadSchedule, get_enclosing_range, get_input_rows, split_range
from fyolo.compiler.targets import Target
from fyolo.model.model import Model


@dataclass(frozen=True, eq=False)
class NetworkPlan:
    """The program, constants and workspace size for one model."""

    program: NetworkProgram
    constants: AlignedBuffer
    workspace_bytes: int
    layers: list[Layer]
    heads_layout: HeadsLayout


def plan_network(
    model: Model, target: Target, precision: Precision, thread_count: int = 1, skip_rows: bool = False
) -> NetworkPlan:
    """Run every compiler stage on `model` except code generation, which `NetworkPlan.program` does on demand.

    With `skip_rows`, the network computes only the rows of its heads in which a score can pass a threshold.
    """
    skipping = RowSkipping(*lower_model(model, precision), model.heads if skip_rows and model.decoder else ())
    stages = skipping.wrap_stages(select_kernels(skipping.layers, target, thread_count))
    layers = [stage.layer for stage in stages]
    groups = form_fusion_groups(stages, thread_count)
    full_tensors = _allocate_full_tensors(groups, skipping)

    constants = ConstantPool()
    padding_patterns = {
        stage.layer.output: constants.add_array(_get_padding_pattern(stage.layer.output, stage.kernel.output))
        for stage in stages
    }
    constant_addresses = {
        stage.layer: [constants.add_array(array) for array in stage.kernel.pack_constants(stage.layer)]
        for stage in stages
    }
    phases = [
        [
            ThreadSchedule(*task, full_tensors, constant_addresses, padding_patterns)
            for task in _partition_group(group, thread_count)
        ]
        for group in groups
    ]

    workspace_bytes = assign_offsets(_group_buffer_pools(full_tensors.values(), phases, thread_count))
    return NetworkPlan(
        _build_program(layers, phases, target, thread_count),
        constants.to_buffer(),
        workspace_bytes,
        layers,
        skipping.layout,
    )


def _allocate_full_tensors(groups: Sequence[FusionGroup], skipping: RowSkipping) -> dict[Tensor, RowBuffer]:
    """Return a full-height buffer for each tensor between fusion `groups`, with the padding rows its consumers read."""
    input_stage = groups[0][0]
    image = input_stage.layer.sources[0]
    full_tensors = {
        image: RowBuffer(Buffer("pixels"), input_stage.kernel.sources[0], range(image.shape.height)),
        skipping.min_logit: RowBuffer(Buffer("heads"), SCALAR_VIEW, range(1)),
    }
    for index, group in enumerate(groups):
        for stage in group:
            for source, window in stage.source_rows:
                if source is not image and (row_buffer := full_tensors.get(source)):
                    row_buffer.row_range, row_buffer.buffer.last = (
                        get_enclosing_range(row_buffer.row_range, get_input_rows(window, range(stage.steps))),
                        index,
                    )
        last_stage = group[-1]
        buffer = Buffer(last_stage.layer.output.region, first=index, last=index)
        full_tensors[last_stage.layer.output] = RowBuffer(
            buffer, last_stage.kernel.output, range(last_stage.steps * last_stage.kernel.rows)
        )
    for row_buffer in full_tensors.values():
        row_buffer.buffer.size = len(row_buffer.row_range) * row_buffer.view.row_bytes
    for tensor, offset in skipping.tensor_offsets.items():
        full_tensors[tensor].buffer.offset = offset
    return full_tensors


def _partition_group(group: FusionGroup, thread_count: int) -> list[tuple[FusionGroup, range]]:
    """Divide `group` among threads: by rows, unless its only kernel is partitioned by output channels."""
    last_stage, steps = group[-1], range(group[-1].steps)
    if last_stage.kernel.partition.part_count == 1:
        return [(group, step_range) for step_range in split_range(steps, thread_count)]
    kernels = (
        replace(last_stage.kernel, partition=ChannelPartition(part, thread_count)) for part in range(thread_count)
    )
    return [([Stage(last_stage.layer, kernel)], steps) for kernel in kernels]


def _group_buffer_pools(
    full_tensors: Iterable[RowBuffer], phases: Sequence[Sequence[ThreadSchedule]], thread_count: int
) -> Iterable[list[Buffer]]:
    """Return the sets of buffers that may share memory.

    Writing a cache line that another core owns is slow. So each thread reuses only its own row buffers, and a full
    tensor reuses only the memory of one of equal size, whose rows were divided among the threads in the same way.
    """
    pools = defaultdict(list)
    for row_buffer in full_tensors:
        if row_buffer.buffer.region == "workspace":
            pools["size", row_buffer.buffer.size].append(row_buffer.buffer)
    for phase_index, schedules in enumerate(phases):
        for thread, schedule in enumerate(schedules):
            for buffer in schedule.buffers:
                buffer.first = buffer.last = phase_index
            pools["thread", thread] += schedule.buffers
    return pools.values() if thread_count > 1 else [[buffer for pool in pools.values() for buffer in pool]]


def _get_padding_pattern(tensor: Tensor, view: View) -> np.ndarray:
    """Return the 4-byte pattern that fills the padding of `tensor`."""
    if tensor.quant_params is None:
        return np.array([0 if tensor.padding == "zero" else -np.inf], np.float32)
    quant_params = tensor.quant_params if tensor.padding == "zero" else tensor.quant_params._replace(zero_point=0)
    return np.full(4, get_stored_zero_point(quant_params, view.element) % 256, np.uint8)


def _build_program(
    layers: list[Layer], phases: Sequence[Sequence[ThreadSchedule]], target: Target, thread_count: int
) -> NetworkProgram:
    layer_indices = {layer: index for index, layer in enumerate(layers)}
    kernels: dict[Kernel, int] = {}

    def resolve_call(call: Call) -> Step:
        routine = call.routine if isinstance(call.routine, str) else kernels.setdefault(call.routine, len(kernels))
        addresses = tuple((buffer.region, buffer.offset + offset) for buffer, offset in call.addresses)
        return Step(layer_indices[call.stage.layer], routine, call.scalars, addresses)

    tasks = tuple(tuple(tuple(map(resolve_call, schedule.calls)) for schedule in schedules) for schedules in phases)
    return NetworkProgram(target, tuple(kernels), tasks, "serial" if thread_count == 1 else "shared")
