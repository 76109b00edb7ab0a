"""Compare the INT8 networks of this version of fyolo with those of another, on one thread.

python -m benchmarks.version_speedup OTHER_SOURCE_DIRECTORY [--model NAME]... [--target sse4]...

Each version calibrates and compiles the models itself, in a worker process. The workers then run in alternation, and
each reports its shortest time. `wasm` is the build without relaxed SIMD, in Node.js.
"""

import os
import statistics
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.mca_throughput import MODELS
from benchmarks.version_speedup.worker import BUNDLED_MODEL

_ROOT = Path(__file__).parents[2]
_ROUND_COUNT = 15


def start_worker(source_directory: Path, model: str) -> subprocess.Popen[str]:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (source_directory, _ROOT)))}
    command = [sys.executable, "-m", "benchmarks.version_speedup.worker", model]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)


def measure_ms(worker: subprocess.Popen[str], target: str) -> float:
    assert worker.stdin and worker.stdout
    print(target, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def main(
    other: Annotated[Path, typer.Argument(help="The `src` directory of the other version.")],
    model: Annotated[list[str] | None, typer.Option(help="Default: the papers' five and the bundled one.")] = None,
    target: Annotated[list[str] | None, typer.Option(help="Default: avx2, sse4 and wasm.")] = None,
) -> None:
    speedups = defaultdict(list)
    print("| Model | Target | Other, ms | This, ms | Speedup |\n|---|---|---|---|---|")
    for name in model or (*MODELS, BUNDLED_MODEL):
        with ExitStack() as stack:
            workers = [stack.enter_context(start_worker(source, name)) for source in (other, _ROOT / "src")]
            for each in target or ("avx2", "sse4", "wasm"):
                rounds = [[measure_ms(worker, each) for worker in workers] for _ in range(_ROUND_COUNT)]
                other_ms, this_ms = map(min, zip(*rounds, strict=True))
                speedups[each].append(other_ms / this_ms)
                print(f"| {name} | `{each}` | {other_ms:.2f} | {this_ms:.2f} | {other_ms / this_ms:.2f}x |", flush=True)
    for each, values in speedups.items():
        print(f"| Geometric mean | `{each}` | | | {statistics.geometric_mean(values):.2f}x |")


typer.run(main)
