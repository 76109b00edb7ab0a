"""Conversion of a model's JSON description between format versions 1 and 2.

Version 1 has a list of nodes, heads that name a node and a `kind`, and `notes` in place of typed fields. Both functions
take parsed JSON. `upgrade_description` passes on what it does not recognize, so that validation reports it.
"""

from collections.abc import Mapping
from typing import Any

from fyolo.errors import ModelError
from fyolo.model.heads import Head
from fyolo.model.model import Model
from fyolo.model.preprocessing import Preprocessing

Json = dict[str, Any]

_OPS = ("input", "conv", "maxpool", "add", "concat", "slice", "upsample")
_ACTIVATIONS = ("linear", "relu", "relu6", "leaky", "logistic")
_WINDOW_KEYS = {"before": "pad_begin", "after": "pad_end"}
_UNTRAINED = "untrained"


def upgrade_description(description: Json) -> Json:
    match description:
        case {"graph": list(nodes), "heads": list(heads), "classes": classes, "resize": resize, "notes": dict(notes)}:
            other_keys = description.keys() - {"graph", "heads", "classes", "resize", "notes"}
        case _:
            raise ModelError("a version 1 description needs graph, heads, classes, resize and notes")
    outputs, upgraded_heads, notes = {}, [], dict(notes)
    for index, head in enumerate(heads):
        match head:
            case {"node": node, "kind": "region" | "yolo" | "ssd" as kind, "anchors": anchors, **rest}:
                outputs[f"output{index}"] = node
                scale_xy: Any = rest.pop("scale_xy", 1.0)
                upgraded = Head.from_kind(f"output{index}", kind, anchors, scale_xy)
                coders = {"box_coder": vars(upgraded.box_coder), "score_coder": vars(upgraded.score_coder)}
                upgraded_heads.append(vars(upgraded) | coders | rest)
            case _:
                raise ModelError(f"heads.{index} needs node, anchors, and a kind of region, yolo or ssd")
    has_random_weights = notes.get("weights") == _UNTRAINED
    if has_random_weights:
        del notes["weights"]
    return {key: description[key] for key in other_keys} | {
        "version": 2,
        "nodes": [_rename_window_keys(node, _WINDOW_KEYS) for node in nodes],
        "outputs": outputs,
        "decoder": {"heads": upgraded_heads, "class_count": classes},
        "preprocessing": {"resize": resize},
        "architecture": notes.pop("architecture", None),
        "backbone": notes.pop("backbone", None),
        "has_random_weights": has_random_weights,
        "holdout": notes.pop("holdout", None),
        "int8_report": notes.pop("int8", None),
        "notes": notes,
    }


def fits_version_1(model: Model) -> bool:
    """Whether version 1 can describe `model` without loss."""
    return (
        model.decoder is not None
        and model.decoder.selector == "nms"
        and model.slice_size is None
        and model.preprocessing in (Preprocessing("stretch"), Preprocessing("letterbox"))
        and all(node.op in _OPS and node.activation in _ACTIVATIONS for node in model.graph)
        and all(conv.window.dilation == 1 for _, conv in model.iter_convs())
        and all(head.kind in ("region", "yolo", "ssd") for head in model.heads)
        and all(name == f"output{index}" for index, name in enumerate(model.graph.outputs))
    )


def downgrade_description(model: Model, description: Json) -> Json:
    """Return what fyolo 0.1 wrote for `model`, with keys in the same order, given its version 2 `description`."""
    window_keys = {new: old for old, new in _WINDOW_KEYS.items()}
    return {
        "version": 1,
        "graph": [_rename_window_keys(node, window_keys) for node in description["nodes"]],
        "heads": [describe_head(model, head) for head in model.heads],
        "classes": model.class_count,
        "imgsz": description["imgsz"],
        "resize": model.preprocessing.resize,
        "names": description["names"],
        "notes": collect_notes(model),
    }


def describe_head(model: Model, head: Head) -> Json:
    anchors = [[float(width), float(height)] for width, height in head.anchors]
    node = model.graph.outputs[head.output]
    return {"node": node, "kind": head.kind, "anchors": anchors, "scale_xy": float(head.scale_xy)}


def collect_notes(model: Model) -> dict[str, str]:
    """Return `model.notes` and the typed fields that version 1 kept there."""
    typed_fields = {
        "architecture": model.architecture,
        "family": model.family,
        "backbone": model.backbone,
        "weights": _UNTRAINED if model.has_random_weights else None,
        "holdout": model.holdout,
        "int8": model.int8_report,
    }
    return dict(model.notes) | {key: text for key, text in typed_fields.items() if text is not None}


def _rename_window_keys(node: Any, new_keys: Mapping[str, str]) -> Any:
    match node:
        case {"window": dict(window)}:
            return node | {
                "window": {new_keys.get(key, key): value for key, value in window.items() if key != "dilation"}
            }
    return node
