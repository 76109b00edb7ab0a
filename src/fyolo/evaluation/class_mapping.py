"""The mapping from a model's classes to a dataset's."""

from collections.abc import Sequence
from dataclasses import dataclass

from fyolo.errors import OptionError
from fyolo.model.class_names import match_names

MAX_LISTED_NAMES = 8


@dataclass(frozen=True)
class ClassMapping:
    to_data: list[int | None]  # the dataset's class id for each class of the model
    model_only: list[str]
    data_only: list[str]


def match_classes(model: Sequence[str], data: Sequence[str]) -> ClassMapping:
    """Match the class names of `model` and `data`. If `data` has only numeric ids, they are taken as the model's."""
    if list(model) == list(data) or (_is_unnamed(data) and not any(name.isdecimal() for name in model)):
        to_data = [class_id if class_id < len(data) else None for class_id in range(len(model))]
    else:
        to_data = match_names(model, data)
    matched = set(to_data) - {None}
    if not matched:
        model_classes = "has no class names" if _is_unnamed(model) else f"has the classes {format_names(model)}"
        raise OptionError(
            f"The model {model_classes}, and the dataset has {format_names(data)}: none match. "
            "Pass the model's classes, in its own order, with --names: voc, coco, or a file with one name per line."
        )
    return ClassMapping(
        to_data,
        [name for name, class_id in zip(model, to_data, strict=True) if class_id is None],
        [name for class_id, name in enumerate(data) if class_id not in matched],
    )


def format_names(names: Sequence[str]) -> str:
    return ", ".join(names[:MAX_LISTED_NAMES]) + (
        f" and {len(names) - MAX_LISTED_NAMES} more" if len(names) > MAX_LISTED_NAMES else ""
    )


def _is_unnamed(names: Sequence[str]) -> bool:
    return all(name == str(class_id) for class_id, name in enumerate(names))
