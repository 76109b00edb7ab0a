"""fyolo init"""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from fyolo.cli import options
from fyolo.cli.console import print_line
from fyolo.errors import OptionError


def init(
    out: Annotated[Path, Option(metavar="FILE", help="The new .safetensors file.")],
    arch: options.Arch = None,
    model: Annotated[
        str | None, Option("--model", "-m", metavar="MODEL", help="A Darknet .cfg or a model, instead of --arch.")
    ] = None,
    classes: Annotated[
        int | None, Option(metavar="N", min=1, help="Default: the class count of --names or --model.")
    ] = None,
    names: options.Names = None,
    imgsz: options.ArchImgsz = None,
    grey: options.Grey = None,
    cm: options.Cm = None,
    dw: options.Dw = None,
    tile: options.Tile = None,
    stage5: options.Stage5 = None,
    batch_norm: options.BatchNorm = None,
    activation: options.Activation = None,
    seed: options.Seed = None,
) -> None:
    """Write an untrained model, to time it before training."""
    from dataclasses import replace

    from fyolo.api.output_path import require_model_path
    from fyolo.model.architectures import DEFAULT_ARCH, DEFAULT_IMGSZ, build_architecture, require_no_settings
    from fyolo.model.architectures.weight_init import replace_classes
    from fyolo.model.class_names import read_names, validate_class_count
    from fyolo.model.file import save_model
    from fyolo.model.opening import open_model

    require_model_path(out, model)
    class_names = None if names is None else read_names(names)
    class_count = validate_class_count(classes or len(class_names or ()))
    settings: dict[str, Any] = {"grey": grey, "cm": cm, "dw": dw, "tile": tile, "stage5": stage5}
    settings |= {"batch_norm": batch_norm, "activation": activation}
    if model is not None:
        require_no_settings({"arch": arch, **settings})
        source = replace(open_model(model, imgsz=imgsz).without_provenance(), weights=None)
        untrained = replace_classes(source, [None] * (class_count or source.class_count), seed or 0)
    elif class_count:
        untrained = build_architecture(
            arch or DEFAULT_ARCH, class_count, imgsz or DEFAULT_IMGSZ, seed=seed or 0, **settings
        )
    else:
        raise OptionError("The class count is required. Pass --classes N or --names.")
    save_model(replace(untrained, names=class_names), out)
    print_line(f"{out}: {untrained.parameter_count:,} parameters, {untrained.macs:,} MACs")
