"""Estimate the cycles of whole INT8 convolution layers on small cores, with llvm-mca.

python -m benchmarks.mca_layers [--core cortex-a53]... [--layers] [--save FILE] [--baseline FILE]

Each loop of a kernel, without its inner loops, is simulated in a steady state and weighted by its iteration count. That
includes transforms and epilogues, but neither caches nor mispredicted branches: these are estimates. To compare two
versions of fyolo, run this with `--save` on the older one, and then with `--baseline` on the newer one.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.mca_throughput import (
    CORES,
    MODELS,
    build_calibrated_model,
    compile_to_blocks,
    iter_conv_kernels,
    run_llvm_mca,
)
from fyolo.compiler.ir import Function
from fyolo.compiler.kernels.base import Kernel
from fyolo.compiler.targets import TARGETS

_ITERATIONS = 8


def count_iterations(function: Function, step_count: int, filter_row_count: float) -> dict[str, float]:
    """Return the total iterations of each loop of a kernel's `function`, by the name of its header block.

    Two bounds are known only at run time: the steps, and the filter rows that do not just read padding.
    """
    definitions = {instruction.result: instruction for instruction in function.body}
    open_blocks, loops = [], []
    for position, (op, _, operands, _) in enumerate(function.body):
        if op in ("if", "do"):
            open_blocks.append(position)
        elif op in ("end", "while"):
            start = open_blocks.pop()
            if op == "while":
                bound = definitions[operands[0]].operands[1]
                count = bound.literal or (step_count if bound is function.parameters[1] else filter_row_count)
                loops.append((range(start, position), count))
    totals = {f"begin{body.start}": 1.0 for body, _ in loops}
    for body, count in loops:
        for inner_body, _ in loops:
            totals[f"begin{inner_body.start}"] *= count if inner_body.start in body else 1
    return totals


@cache
def estimate_cycles(kernel: Kernel, pointer_count: int, height: int, core: str) -> float:
    function, blocks = compile_to_blocks(kernel, pointer_count, CORES[core].triple)
    iterations = count_iterations(function, -(-height // kernel.rows), filter_row_count=3 - 2 / height)
    counts, bodies = {}, defaultdict[str, list[str]](list)
    for block, instructions in blocks:
        if header := re.match(r"\.L(BB\w+):\s+\S+ %(begin\d+).*Loop Header", block, re.DOTALL):
            counts[header[1]] = iterations[header[2]]
        if loop := header or re.search(r"in Loop: Header=(BB\w+)", block):
            bodies[loop[1]] += instructions
    cycles = run_llvm_mca(list(bodies.values()), core, "Total Cycles", _ITERATIONS)
    return sum(counts[loop] * total / _ITERATIONS for loop, total in zip(bodies, cycles, strict=True))


def iter_layer_cycles(name: str, core: str) -> Iterator[tuple[str, float]]:
    for layer, kernel, pointer_count in iter_conv_kernels(
        build_calibrated_model(name), TARGETS[CORES[core].target], "int8"
    ):
        yield layer.label, estimate_cycles(kernel, pointer_count, layer.output.shape.height, core)


def main(
    core: Annotated[list[str] | None, typer.Option(help="Default: the Cortex-A53 and A72.")] = None,
    layers: Annotated[bool, typer.Option(help="Print a row for each layer.")] = False,
    save: Annotated[Path | None, typer.Option(help="Write the estimates to this JSON file.")] = None,
    baseline: Annotated[Path | None, typer.Option(help="Compare with a file from --save.")] = None,
) -> None:
    baseline_cycles, cycles = json.loads(baseline.read_text()) if baseline else {}, Counter[str]()
    print("| Core | Model | Layers | Estimated cycles, thousands | Speedup |\n|---|---|---|---|---|")
    for core_name in core or ("cortex-a53", "cortex-a72"):
        for name in MODELS:
            rows = set()
            for label, layer_cycles in iter_layer_cycles(name, core_name):
                kind, layer_row = (
                    f"{core_name} | {name} | {each}"
                    for each in ("depthwise" if "depthwise" in label else "dense", label)
                )
                cycles.update({kind: layer_cycles, layer_row: layer_cycles})
                rows.add(layer_row if layers else kind)
            for row in filter(rows.__contains__, cycles):
                speedup = f"{baseline_cycles[row] / cycles[row]:.2f}x" if row in baseline_cycles else ""
                print(f"| {row} | {cycles[row] / 1000:.0f} | {speedup} |", flush=True)
    if save:
        save.write_text(json.dumps(cycles))


if __name__ == "__main__":
    typer.run(main)
