"""A model's layers and cost, as the JSON of `fyolo info`."""

import math
from dataclasses import asdict
from typing import Any

from fyolo.model.model import Model
from fyolo.model.version_1 import collect_notes, describe_head


def summarize_model(model: Model) -> dict[str, Any]:
    return {
        "parameters": model.parameter_count,
        "macs": model.macs,
        "imgsz": list(model.imgsz),
        "resize": model.preprocessing.resize,
        "preprocessing": asdict(model.preprocessing),
        "classes": model.class_count,
        "names": list(model.labels),
        "candidates": model.candidate_count if model.decoder else 0,
        "has_weights": model.weights is not None,
        "calibrated": model.calibration is not None,
        "notes": collect_notes(model),
        "heads": [describe_head(model, head) for head in model.heads] if model.decoder else [],
        "layers": [_summarize_node(model, index) for index in range(len(model.graph))],
    }


def _summarize_node(model: Model, index: int) -> dict[str, Any]:
    node = model.graph[index]
    parameter_names = (f"{index}.{name}" for name in ("weight", "bias", "scale"))
    return {
        "op": node.op,
        "inputs": list(node.inputs),
        "settings": ", ".join(node.describe_settings()),
        "shape": list(model.shapes[index]),
        "parameters": sum(math.prod(model.weight_layout.get(name, (0,))) for name in parameter_names),
        "macs": model.count_node_macs(index),
    }
