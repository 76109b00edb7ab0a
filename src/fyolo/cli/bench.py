"""fyolo bench"""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import fyolo
from fyolo.cli import options
from fyolo.cli.console import print_json, print_line, print_table


def bench(
    model: options.Model = None,
    engine: Annotated[
        list[str] | None, Option(metavar="ENGINE", help="An engine to time. Repeat it to compare.")
    ] = None,
    image: Annotated[
        Path | None, Option(metavar="FILE", help="The input image. Default: 640x480 pixels of noise.")
    ] = None,
    layers: Annotated[bool, Option("--layers", help="Also time each layer of the native engine.")] = False,
    runs: Annotated[int, Option(metavar="N", min=1, help="Timed calls of each stage.")] = 100,
    warmup: Annotated[int, Option(metavar="N", min=0, help="Untimed calls before them.")] = 5,
    json: options.Json = False,
    weights: options.Weights = None,
    names: options.Names = None,
    imgsz: options.Imgsz = None,
    precision: options.Precision = None,
    threads: options.Threads = 1,
    target: options.Target = None,
    preprocess: options.Preprocess = None,
) -> None:
    """Measure latency by stage and by engine."""
    from fyolo.bench.latency import benchmark_layers, benchmark_stages, make_noise_frame
    from fyolo.imaging.image_io import read_image
    from fyolo.parallel import get_core_count

    bgr = read_image(image)[..., ::-1].copy() if image else make_noise_frame()
    threads = min(threads, get_core_count())  # as `load` does, so that the report has the actual count
    detectors = [
        fyolo.load(model, weights, names, imgsz, name, precision, threads, target, preprocess)
        for name in (dict.fromkeys(engine) if engine else [None])
    ]
    report = {"model": model, "threads": threads, **benchmark_stages(detectors, bgr, runs, warmup)}
    if layers:
        report |= benchmark_layers(detectors[0].get_model(bgr.shape[:2]), precision, target, runs)
    if json:
        print_json(report)
        return
    _print_stages(report)
    if layers:
        _print_layers(report)


def _print_stages(report: dict[str, Any]) -> None:
    (height, width), frame = report["imgsz"], report["frame"]
    print_line(f"CPU       {report['cpu']}, target {report['target']}")
    print_line(f"Model     {report['model']}, input {height}x{width}, {report['macs'] / 1e6:,.1f} MMAC")
    print_line(f"Frame     {frame['width']}x{frame['height']}, boxes found: {frame['boxes']}")
    print_line(f"Protocol  batch 1, threads: {report['threads']}, warm-ups: {report['warmup']}, runs: {report['runs']}")
    print_line()
    rows = (
        [
            *((engine["engine"], engine["detail"]) if index == 0 else ("", "")),
            stage,
            *(f"{timing[key]:.3f}" for key in ("mean_ms", "median_ms", "p99_ms")),
            f"{timing['ratio']:.2f}x" if stage in ("network", "total") else "",  # the engines share the other stages
        ]
        for engine in report["engines"]
        for index, (stage, timing) in enumerate(engine["stages"].items())
    )
    print_table(("Engine", "", "Stage", "Mean ms", "Median ms", "p99 ms", "To fastest"), rows, text_column_count=3)


def _print_layers(report: dict[str, Any]) -> None:
    peak, layers = report["peak_macs_per_second"], report["layers"]
    macs, ms = (sum(layer[key] for layer in layers) for key in ("macs", "ms"))
    total = {"layer": "all", "macs": macs, "ms": ms, "share_of_peak": macs / ms * 1e3 / peak}
    rows = (
        [
            layer["layer"],
            f"{layer['macs'] / 1e6:,.2f}",
            f"{layer['ms']:.4f}",
            f"{layer['ms'] / ms:.1%}",
            f"{layer['share_of_peak']:.0%}" if layer["macs"] else "",
        ]
        for layer in (*layers, total)
    )
    print_line()
    print_line(f"The native engine on one thread, skipping no rows. The core's peak is {peak / 1e9:,.1f} GMAC/s.")
    print_line()
    print_table(("Layer", "MMAC", "Median ms", "Of time", "Of peak"), rows)
