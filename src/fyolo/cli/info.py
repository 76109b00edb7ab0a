"""fyolo info"""

from collections.abc import Iterator
from typing import Any

from fyolo.cli import options
from fyolo.cli.console import print_json, print_line, print_table


def info(
    model: options.Model = None,
    json: options.Json = False,
    weights: options.Weights = None,
    names: options.Names = None,
    imgsz: options.Imgsz = None,
    preprocess: options.Preprocess = None,
) -> None:
    """Show a model's layers and cost."""
    from fyolo.model.opening import open_model
    from fyolo.model.summary import summarize_model

    loaded_model = open_model(model, weights, names, imgsz, preprocess)
    summary = summarize_model(loaded_model)
    if json:
        print_json(summary)
        return
    header = "#", "Layer", "From", "Settings", "Output", "Parameters", "MACs", "Share"
    print_table(header, _format_rows(summary), text_column_count=4)
    print_line()
    precision = "float32, calibrated for INT8" if loaded_model.calibration else "float32"
    heads = (f"{head['kind']} on layer {head['node']} (anchors: {len(head['anchors'])})" for head in summary["heads"])
    class_names = ", ".join(loaded_model.names) if loaded_model.names else "unnamed (pass --names)"
    fields = {
        "Input": f"{_format_shape(loaded_model.shapes[0])} (height, width, channels), by {summary['resize']}",
        "Preprocess": str(loaded_model.preprocessing),
        "Parameters": f"{loaded_model.parameter_count:,}",
        "MACs": f"{loaded_model.macs:,}",
        "Weights": precision if loaded_model.weights else "none: it can be trained, but not run",
        "Heads": f"{'; '.join(heads) or 'none'}; {summary['candidates']:,} candidates",
        "Classes": f"{loaded_model.class_count}: {class_names}",
    }
    for label, value in (*fields.items(), *summary["notes"].items()):
        print_line(f"{label:<11} {value}")


def _format_rows(summary: dict[str, Any]) -> Iterator[list[object]]:
    for index, layer in enumerate(summary["layers"]):
        inputs = "" if layer["inputs"] == [index - 1] else ", ".join(map(str, layer["inputs"]))
        macs = layer["macs"]
        cost = [f"{layer['parameters']:,}", f"{macs:,}", f"{macs / summary['macs']:.1%}"] if macs else [""] * 3
        yield [index, layer["op"], inputs, layer["settings"], _format_shape(layer["shape"]), *cost]


def _format_shape(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))
