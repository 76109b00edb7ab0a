"""Estimate the throughput of the convolutions' inner loops on four small cores, with llvm-mca.

python benchmarks/mca_throughput.py [--core cortex-a53]... [--layers]

A loop's fraction of peak is the cycles that its multiply instructions would take alone, over its total cycles.
llvm-mca does not model caches, so these are not measurements, and give no latency for a whole model. Caveats:

- Where a reduction is short (INT8 depthwise; INT8 pointwise on few channels) the loop also scales, rounds and stores.
- The 3x3 loops of most layers are those of Winograd's algorithm, whose multiplies count once each.
- The A53's model retires in order, so any load or add after a float multiply stalls for five or six cycles.
"""

import re
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import skimage.data
import typer

from fyolo.compiler.codegen import create_target_machine, lower_to_llvm
from fyolo.compiler.driver import plan_network
from fyolo.compiler.ir import Function
from fyolo.compiler.kernels.base import Kernel
from fyolo.compiler.kernels.conv_base import ConvKernel
from fyolo.compiler.layers import Layer, Precision
from fyolo.compiler.targets import TARGETS, Target
from fyolo.model.architectures import build_architecture
from fyolo.model.model import Model
from fyolo.quantization import calibrate

IMGSZ = 224
ITERATIONS = 50
MODELS: dict[str, tuple[str, int, dict[str, Any]]] = {
    "YOLO-LITE": ("yolo-lite", 20, {}),
    "M1-1-1": ("m1", 4, {"cm": 1, "dw": 1}),
    "M1-0.5-4": ("m1", 4, {"cm": 0.5, "dw": 4}),
    "M2-1-4": ("m2", 4, {"cm": 1, "dw": 4}),
    "M2-0.5-4": ("m2", 4, {"cm": 0.5, "dw": 4}),
}
_CALIBRATION_IMAGES = [Path(skimage.data.data_dir) / name for name in ("astronaut.png", "coffee.png")]
LAYER_KINDS = ("3x3", "pointwise", "depthwise")


class Core(NamedTuple):
    target: str
    triple: str
    model: str  # llvm-mca's name for it


CORES = {
    "cortex-a53": Core("neon", "aarch64-unknown-linux-gnu", "cortex-a53"),
    "cortex-a72": Core("neon", "aarch64-unknown-linux-gnu", "cortex-a72"),
    # Under its own name the A76 gets the A57's pipelines. The N1 is the same core, made for servers.
    "cortex-a76": Core("neon-dot", "aarch64-unknown-linux-gnu", "neoverse-n1"),
    "silvermont": Core("sse4", "x86_64-unknown-linux-gnu", "silvermont"),
}
_MULTIPLY_PATTERNS = {
    "fp32": re.compile(r"(fmla|vmul\.f32|vmla\.f32|v?mulps|vfmadd\w+)\s"),
    "int8": re.compile(
        r"(sdot|smull2?|smlal2?|vmull\.s(8|16)|vmlal\.s(8|16)|v?pmadd\w+|pmullw|(\{vex\}\s+)?vpdpbusd)\s"
    ),
}
_SPILL_PATTERN = re.compile(r"\b([qds]|[xyz]mm)\d+\b.*(Spill|Reload)")
_STORE_PATTERN = re.compile(r"v?st|v?mov\w+\s+%[xyz]mm\d+, .*\(")


class Loop(NamedTuple):
    instructions: tuple[str, ...]
    multiplies: tuple[str, ...]
    spills: int  # instructions that spill a vector to the stack or reload it


@cache
def papers_model(name: str) -> Model:
    """Build `MODELS[name]` quickly, with dummy calibration ranges and so without 16-bit chains."""
    arch, classes, settings = MODELS[name]
    model = build_architecture(arch, classes, IMGSZ, **settings)
    min_values = [0 if getattr(node, "activation", "").startswith("relu") else -6 for node in model.graph]
    calibration = {f"{index}.range": np.float32([min_value, 6]) for index, min_value in enumerate(min_values)}
    calibration |= {f"{index}.correction": np.zeros(conv.channels, np.float32) for index, conv in model.iter_convs()}
    return replace(model, calibration=calibration)


@cache
def build_calibrated_model(name: str) -> Model:
    """Calibration decides which layers add in 16 bits."""
    arch, class_count, settings = MODELS[name]
    return calibrate(build_architecture(arch, class_count, IMGSZ, **settings), _CALIBRATION_IMAGES)


def iter_conv_kernels(model: Model, target: Target, precision: Precision) -> Iterator[tuple[Layer, Kernel, int]]:
    """Yield each convolution's layer, its kernel, and the number of pointers that the kernel takes."""
    network = plan_network(model, target, precision)
    steps = (step for phase in network.program.phases for task in phase for step in task)
    for layer_index, step in {step.layer: step for step in steps if isinstance(step.routine, int)}.items():
        layer, kernel = network.layers[layer_index], network.program.kernels[step.routine]
        if isinstance(kernel, ConvKernel) and layer.macs:
            yield layer, kernel, len(step.addresses)


def main_loops(model: Model, target: Target, triple: str, precision: Precision) -> Iterator[tuple[Layer, Loop]]:
    for layer, kernel, pointer_count in iter_conv_kernels(model, target, precision):
        yield layer, _find_main_loop(kernel, pointer_count, triple, precision)


@cache
def compile_to_blocks(
    kernel: Kernel, pointer_count: int, triple: str
) -> tuple[Function, list[tuple[str, tuple[str, ...]]]]:
    """Return the IR of `kernel`, and each basic block of its assembly: the commented text, and the instructions."""
    machine, function = create_target_machine(kernel.target, triple), kernel.build_function("kernel", pointer_count)
    function.exported = True
    machine.set_asm_verbosity(True)  # for the comments that mark loops and spills
    assembly = machine.emit_assembly(lower_to_llvm([function], machine))
    return function, [
        (
            block,
            tuple(re.sub(r"\s+(//|#|@) .*", "", line) for line in re.findall(r"^\t([a-z{].*)", block, re.MULTILINE)),
        )
        for block in re.split(r"^(?=\.LBB|\S+ %bb)", assembly, flags=re.MULTILINE)
    ]


def _find_main_loop(kernel: Kernel, pointer_count: int, triple: str, precision: Precision) -> Loop:
    """Return the first innermost loop that only accumulates or, for a short reduction, includes the epilogue."""
    loops = []
    for block, instructions in compile_to_blocks(kernel, pointer_count, triple)[1]:
        multiplies = tuple(filter(_MULTIPLY_PATTERNS[precision].match, instructions))
        if "Inner Loop Header" in block and multiplies:
            lines = [line.strip() for line in block.splitlines()]
            spills = sum(bool(_SPILL_PATTERN.search(line)) for line in lines)
            has_stores = any(_STORE_PATTERN.match(line) for line in lines if "Spill" not in line)
            loops.append((has_stores, Loop(instructions, multiplies, spills)))
    return min(loops, key=lambda pair: pair[0])[1]


@cache
def estimate_peak_fraction(loop: Loop, core: str) -> float:
    without_loads = [re.sub(r"-?\w*\([^)]*\)", "%xmm0", multiply) for multiply in loop.multiplies]
    (min_cycles,) = run_llvm_mca([without_loads], core, "Block RThroughput", ITERATIONS)
    (cycles,) = run_llvm_mca([loop.instructions], core, "Total Cycles", ITERATIONS)
    return min_cycles / (cycles / ITERATIONS)


def run_llvm_mca(regions: Sequence[Sequence[str]], core: str, statistic: str, iteration_count: int) -> list[float]:
    """Simulate each of `regions` as a loop, and return its `statistic`."""
    _, triple, model = CORES[core]
    command = [_find_llvm_mca(), f"-mtriple={triple}", f"-mcpu={model}", f"-iterations={iteration_count}"]
    source = "\n".join(line for region in regions for line in ("# LLVM-MCA-BEGIN", *region, "# LLVM-MCA-END"))
    report = subprocess.run(command, input=source + "\n", capture_output=True, text=True, check=True).stdout
    return [float(text.split()[0]) for text in report.split(f"{statistic}:")[1:]]


def _find_llvm_mca() -> str:
    """Older versions have no model of the N1."""
    if path := shutil.which("llvm-mca-22"):
        return path
    raise SystemExit("This needs llvm-mca-22. On Debian: apt-get install llvm-22")


def _get_layer_kind(layer: Layer) -> str:
    return "depthwise" if "depthwise" in layer.label else "pointwise" if "1x1" in layer.label else "3x3"


def main(
    core: Annotated[list[str] | None, typer.Option(help="Default: all four.")] = None,
    layers: Annotated[bool, typer.Option(help="Print a row for each layer.")] = False,
) -> None:
    print("| Core | Target | Precision | Loop | Estimated fraction of peak | Lowest | Layers | Layers that spill |")
    print("|---|---|---|---|---|---|---|---|")
    for name in core or CORES:
        target, triple, _ = CORES[name]
        for precision in ("fp32", "int8"):
            rows = defaultdict(list)
            for title in MODELS:
                for layer, loop in main_loops(build_calibrated_model(title), TARGETS[target], triple, precision):
                    row = f"{title}: {layer.label}" if layers else _get_layer_kind(layer)
                    rows[row].append((layer.macs, estimate_peak_fraction(loop, name), loop.spills > 0))
            for row in rows if layers else LAYER_KINDS:
                macs, fractions, spills = np.transpose(rows[row])
                overall = macs.sum() / (macs / fractions).sum()  # weighted by each layer's time
                cells = f"{overall:.0%} | {fractions.min():.0%} | {len(macs)} | {spills.sum():.0f}"
                print(f"| {name} | `{target}` | {precision} | {row} | {cells} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
