"""Instruction scheduling for the multiplies and adds of a tile.

When every register is in use, LLVM's scheduler hoists loads or reassociates the sums until it spills. The `barrier`
instruction prevents that. It is an empty `asm volatile` whose operands must be in registers, and before which no later
load may start. Its `detail` is the operands' constraint letter. It changes no result, so a renderer may omit it.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from fyolo.compiler.ir import Function, Instruction, Value
from fyolo.compiler.kernels.conv_base import Arithmetic
from fyolo.compiler.targets import UNCONSTRAINED, Target


def release_registers(f: Function, target: Target) -> None:
    """Emit an empty `asm volatile` that overwrites every vector register, where there are only 16 of x86's.

    LLVM hoists constants out of a kernel's loops, and may then spill accumulators to keep those in registers.
    """
    if target.arch == "x86_64" and target.registers == 16:
        f.emit_statement("clobber", detail=[f"xmm{n}" for n in range(target.registers)])


@contextmanager
def schedule_instructions(f: Function, arithmetic: Arithmetic) -> Iterator[set[Value]]:
    """Order the block's dependency chains, such as a multiply and its add. The block adds each result to the set."""
    start, chain_results = len(f.body), set[Value]()
    yield chain_results
    order, is_x86 = arithmetic.order, arithmetic.target.arch == "x86_64"
    if order == UNCONSTRAINED:
        return
    scheduled: list[tuple[tuple[int, int], Instruction]] = []  # keyed by time slot, then by order within the slot
    pending_values: list[Value] = []
    chain_index = step = 0

    # Delaying every step of a 16-bit chain would spill, so only those around its widening lag.
    delayed_values = {
        value
        for op, result, operands, _ in f.body[start:]
        if op == "intrinsic" and result is not None and result.type == arithmetic.accumulator_type
        for value in (result, operands[0])
    }

    def emit_barrier(*values: Value) -> None:
        scheduled.append(((chain_index + step, step), Instruction("barrier", None, values, "v" if is_x86 else "w")))

    for instruction in f.body[start:]:
        op, result, operands, _ = instruction
        is_arithmetic = result is not None and result.type.lanes > 1 and op in ("add", "mul", "fma", "intrinsic")
        # Loads start one slot early too, except in INT8, whose longer chains leave no register for that.
        early = order.overlapped and not arithmetic.integer and not is_arithmetic
        scheduled.append(((chain_index + step - early, step - early), instruction))
        if result is None or not is_arithmetic:
            continue
        if result in chain_results:
            # Otherwise x86 would move the accumulator into the register of a dead operand, again in every slot.
            pending_values += [result, *({"add": operands[1:], "fma": operands[:2]}.get(op, ()) if is_x86 else ())]
            if (chain_index + 1) % order.batch == 0:
                emit_barrier(*pending_values)
                pending_values.clear()
            chain_index, step = chain_index + 1, 0
        elif order.overlapped and (arithmetic.chain_length == 1 or result in delayed_values):
            emit_barrier(result)
            step += 1
    f.body[start:] = [instruction for _, instruction in sorted(scheduled, key=lambda pair: pair[0])]
