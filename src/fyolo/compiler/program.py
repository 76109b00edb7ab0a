"""The generated code of a network: its kernels, and the entry point that calls them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from fyolo.compiler.ir import I64, INDEX, POINTER, Function, Value, Variable
from fyolo.compiler.kernels import data_movement
from fyolo.compiler.kernels.base import Kernel
from fyolo.compiler.layout import ALIGNMENT
from fyolo.compiler.memory import Region
from fyolo.compiler.targets import Target

REGIONS: tuple[Region, ...] = get_args(Region)
_MAX_SPIN_COUNT = 20_000  # a few microseconds, after which a waiting thread yields its core


class Step(NamedTuple):
    """One call, with every argument resolved."""

    layer: int
    routine: int | Literal["fill", "slide"]  # an int is an index into `NetworkProgram.kernels`
    scalars: tuple[int, ...]
    addresses: tuple[tuple[Region, int], ...]


Task = tuple[Step, ...]


@dataclass(frozen=True)
class NetworkProgram:
    """Exports `network(pixels, heads, workspace, constants, ...)`. The remaining arguments depend on `mode`:

    - `serial`: none.
    - `timed`: a 64-bit counter for each layer, to which its clock ticks are added.
    - `shared`: `sync_bytes` of zeros, the caller's thread index, the 1-based frame number, and a function that yields
      the core. Every thread returns when the frame is done, and steals the tasks of threads that start late.
    """

    target: Target
    kernels: tuple[Kernel, ...]
    phases: tuple[tuple[Task, ...], ...]  # the tasks of a phase may run concurrently
    mode: Literal["serial", "timed", "shared"]

    @property
    def sync_bytes(self) -> int:
        return (1 + sum(map(len, self.phases))) * ALIGNMENT

    def build_functions(self) -> list[Function]:
        routines: dict[int | str, Function] = {
            "fill": data_movement.build_fill_function(),
            "slide": data_movement.build_slide_function(),
        }
        for step in (step for phase in self.phases for task in phase for step in task):
            if isinstance(step.routine, int) and step.routine not in routines:
                kernel = self.kernels[step.routine]
                name = f"{type(kernel).__name__.lower()}_{step.routine}"
                routines[step.routine] = kernel.build_function(name, len(step.addresses))

        mode_parameters = {"serial": [], "timed": [POINTER], "shared": [POINTER, INDEX, INDEX, POINTER]}[self.mode]
        entry = Function("network", [POINTER] * len(REGIONS) + mode_parameters, exported=True)
        bases, options = entry.parameters[: len(REGIONS)], entry.parameters[len(REGIONS) :]
        phases: list[list[Function]] = []
        for phase in self.phases:
            # A function for each task keeps LLVM's time linear in the number of calls.
            names = [f"task_{len(phases)}_{n}" for n in range(len(phase))]
            phases.append(
                [self._build_task_function(name, task, routines) for name, task in zip(names, phase, strict=True)]
            )
        tasks = [task for phase in phases for task in phase]
        if self.mode == "shared":
            _emit_parallel_dispatch(entry, phases, bases, *options)
        else:
            for task in tasks:
                entry.call_function(task, *entry.parameters)
        return [*routines.values(), *tasks, entry]

    def _build_task_function(self, name: str, task: Task, routines: dict[int | str, Function]) -> Function:
        timed = self.mode == "timed"
        f = Function(name, [POINTER] * (len(REGIONS) + timed))
        bases = dict(zip(REGIONS, f.parameters, strict=False))
        for step in task:
            start_ticks = f.call_intrinsic("readcyclecounter", I64) if timed else None
            f.call_function(
                routines[step.routine], *step.scalars, *(bases[region] + offset for region, offset in step.addresses)
            )
            if start_ticks is not None:
                counter = f.parameters[-1] + step.layer * I64.bytes
                counter.store(counter.load(I64) + f.call_intrinsic("readcyclecounter", I64) - start_ticks)
        return f


def _emit_parallel_dispatch(
    f: Function,
    phases: Sequence[Sequence[Function]],
    bases: Sequence[Value],
    sync: Value,
    thread: Value,
    frame: Value,
    yield_core: Value,
) -> None:
    """Emit work stealing: each thread claims its own task first, for cache locality, and then any unclaimed one.

    `sync` contains the total count of completed tasks and, for each task, the last frame in which it was claimed.
    Neither is reset, so a thread that wakes after its frame has ended has nothing to claim or wait for.
    """
    previous_task_count, task_count = (frame - 1) * sum(map(len, phases)), 0
    for phase in phases:
        for attempt in f.for_range(len(phase)):
            task_index = thread + attempt
            task_index = task_index - task_index // len(phase) * len(phase)
            claim = sync + (task_index + (1 + task_count)) * ALIGNMENT
            with f.if_then(f.emit_value("atomic_update", INDEX, claim, frame, detail="max") < frame):
                for index, task in enumerate(phase):
                    with f.if_then(task_index.equals(index)):
                        f.call_function(task, *bases)
                f.emit_value("atomic_update", INDEX, sync, f.coerce_operand(1, INDEX), detail="add")
        task_count += len(phase)
        _emit_spin_wait(f, sync, previous_task_count + task_count, yield_core)


def _emit_spin_wait(f: Function, counter: Value, until: Value, yield_core: Value) -> None:
    spin_count = Variable(f.coerce_operand(0, INDEX))
    with f.while_loop(lambda: f.emit_value("atomic_load", INDEX, counter) < until):
        spin_count.set(spin_count.get() + 1)
        with f.if_then(spin_count.get() > _MAX_SPIN_COUNT):
            f.emit_statement("call_pointer", yield_core)
