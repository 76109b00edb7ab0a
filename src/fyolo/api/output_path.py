"""Validation of the path that a new model is saved to."""

from pathlib import Path

from fyolo.errors import OutputError
from fyolo.files import StrPath
from fyolo.model.file import load_model
from fyolo.model.model import Model


def require_model_path(out: Path, source: StrPath | Model | None) -> None:
    """Raise `OutputError` if `out` is not a .safetensors path, is the input `source`, or contains a trained model."""
    if out.suffix != ".safetensors":
        raise OutputError(f"{out}: a model's file name must end in .safetensors. Pass a different --out.")
    is_source = source is not None and not isinstance(source, Model) and out.resolve() == Path(source).resolve()
    if out.exists() and (is_source or not load_model(out).has_random_weights):
        raise OutputError(f"{out} already exists, and would be lost. Remove it, or pass a different --out.")
