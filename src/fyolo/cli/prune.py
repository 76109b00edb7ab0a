"""fyolo prune"""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import fyolo
from fyolo.cli import options, train
from fyolo.cli.console import log_message, print_table
from fyolo.errors import OptionError

DEFAULT_MACS = 0.5


def prune(
    model: options.Model,
    out: Annotated[Path, Option(metavar="FILE", help="The new .safetensors file.")],
    macs: Annotated[
        float | None, Option(metavar="0..1", help="Prune filters, keeping this fraction of the MACs. Default: 0.5.")
    ] = None,
    tile: Annotated[
        int | None, Option(metavar="N", min=1, help="Keep channel counts multiples of this. Default: 16.")
    ] = None,
    sparsity: Annotated[
        float | None, Option(metavar="0..1", help="Instead, set this fraction of the weights to zero.")
    ] = None,
    data: Annotated[
        Path | None, Option("--data", "-d", metavar="PATH", help="Fine-tune on this dataset afterwards.")
    ] = None,
    epochs: train.Epochs = None,
    hours: train.Hours = None,
    device: train.Device = None,
    threads: train.Threads = None,
    weights: options.Weights = None,
    names: options.Names = None,
    imgsz: options.Imgsz = None,
) -> None:
    """Prune filters or individual weights from a trained model."""
    from fyolo.api.output_path import require_model_path
    from fyolo.model.file import load_model, save_model
    from fyolo.model.opening import open_model
    from fyolo.pruning import prune_filters, prune_weights
    from fyolo.pruning.structured import TILE

    if sparsity is not None and (macs, tile) != (None, None):
        raise OptionError("--sparsity prunes individual weights, and --macs and --tile prune filters. Choose one.")
    if data is None and (epochs, hours, device, threads) != (None,) * 4:
        raise OptionError("--epochs, --hours, --device and --threads are for fine-tuning. Pass --data too.")
    require_model_path(out, model)
    stages = {"before": (source := open_model(model, weights, names, imgsz))}
    if sparsity is None:
        stages["pruned"] = prune_filters(source, DEFAULT_MACS if macs is None else macs, tile or TILE)
    else:
        stages["pruned"] = prune_weights(source, sparsity)

    scores = dict.fromkeys(stages, "-")
    if data:
        from fyolo.data import open_dataset
        from fyolo.evaluation import evaluate
        from fyolo.training.splits import get_training_splits

        dataset = open_dataset(data)
        val_samples = get_training_splits(dataset)[1].samples
        for stage, stage_model in stages.items():
            scores[stage] = (
                f"{evaluate(fyolo.load(stage_model, precision='fp32'), val_samples, dataset.names).map50:.3f}"
            )
        settings: dict[str, Any] = {"epochs": epochs, "hours": hours, "device": device, "threads": threads}
        trained = fyolo.train(data, model=stages["pruned"], keep_zeros=sparsity is not None, freeze=0, **settings)
        if trained is None:
            return
        stages["fine-tuned"], scores["fine-tuned"] = load_model(trained.best), f"{trained.map50:.3f}"
    else:
        log_message("Pruning reduces accuracy until the model is fine-tuned. Add --data to do both at once.")

    save_model([*stages.values()][-1], out)
    rows = (
        (
            stage,
            f"{stage_model.parameter_count:,}",
            f"{sum(int((w == 0).sum()) for w in stage_model.require_weights().values() if w.ndim > 1):,}",
            f"{stage_model.macs:,}",
            scores[stage],
        )
        for stage, stage_model in stages.items()
    )
    print_table(("model", "parameters", "zero weights", "MACs", "mAP50"), rows)
    log_message(f"Saved {out}")
