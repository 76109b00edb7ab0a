"""A loop of only multiply-adds, which measures the peak throughput of a core."""

from dataclasses import dataclass

from fyolo.compiler.ir import INDEX, POINTER, Function, Value
from fyolo.compiler.kernels.conv_base import Arithmetic, loop_with_carried_values

_UNROLL = 4


@dataclass(frozen=True)
class PeakProgram(Arithmetic):
    """Exports `peak(memory, iteration_count)`, where `memory` is `memory_bytes` of zeros."""

    @property
    def macs_per_iteration(self) -> int:
        return _UNROLL * self._accumulator_count * self.target.lanes * self.depth

    @property
    def memory_bytes(self) -> int:
        return (_UNROLL * self._accumulator_count + 1) * self.target.vector_bytes

    @property
    def _accumulator_count(self) -> int:
        return min(16, self.target.registers - 4)

    def build_functions(self) -> list[Function]:
        f = Function("peak", [POINTER, INDEX], exported=True)
        memory, iteration_count = f.parameters
        size = self.target.vector_bytes
        accumulators = [memory.load(self.accumulator_type, n * size) for n in range(self._accumulator_count)]
        weights = memory.load(self.weight_type)
        for (iteration,) in loop_with_carried_values(f, [iteration_count], accumulators):
            inputs = memory + (iteration & 1) * size  # a moving address, so that no product can be reused
            for n in range(_UNROLL * self._accumulator_count):
                accumulators[n % self._accumulator_count] = self._emit_step(
                    accumulators[n % self._accumulator_count], inputs + n * size, weights
                )
        for n, value in enumerate(accumulators):
            memory.store(value, n * size)
        return [f]

    def _emit_step(self, accumulator: Value, inputs: Value, weights: Value) -> Value:
        if not self.integer and not self.target.fma:
            return accumulator * weights  # an upper bound: at best, the adds run in pipelines of their own
        # A dot product of several instructions loads its input from memory, or it would stall on its own result.
        return self.multiply_add(
            accumulator, inputs.load(self.accumulator_type) if self.cost > 1 else accumulator, weights
        )
