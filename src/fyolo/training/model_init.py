"""The initial model of a training run, optionally with a pretrained backbone.

An architecture or an existing model is fitted to the dataset's classes and boxes. An ImageNet backbone comes from a
file, a directory or the Hugging Face hub.
"""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import load_file

from fyolo.data import Sample
from fyolo.errors import ModelError, OptionError, require_extra
from fyolo.model import bundled
from fyolo.model.architectures import DEFAULT_ARCH, DEFAULT_IMGSZ, build_architecture, require_no_settings
from fyolo.model.architectures.m3 import BACKBONE, get_backbone_names
from fyolo.model.architectures.weight_init import is_trained, load_pretrained_weights, replace_classes
from fyolo.model.channel_scales import remove_calibration
from fyolo.model.class_names import match_names
from fyolo.model.file import load_model
from fyolo.model.graph import MAX_SIDE
from fyolo.model.heads import Head, HeadKind
from fyolo.model.model import Model
from fyolo.model.opening import open_model
from fyolo.training.anchors import compute_anchor_fit, fit_anchors
from fyolo.training.dataloader import get_targets
from fyolo.training.losses import choose_loss
from fyolo.training.losses.quality import SCALE_XY, quality_loss
from fyolo.training.losses.region import region_loss
from fyolo.training.options import ARCHITECTURE_SETTINGS, Options

LARGER_SIZES = (320, 416)
MIN_OBJECT_PIXELS = 28  # pixels: about a cell of the coarsest grid
ASPECT_RATIO_QUANTILES = (0.05, 0.95)
MIN_ANCHOR_IOU = 0.35  # the mean IoU of boxes with their best anchors, below which even trained anchors are replaced


BACKBONE_FILE = "model.safetensors"


def has_pretrained_backbone(model: Model) -> bool:
    return model.backbone is not None


class InitialModel(NamedTuple):
    model: Model
    trained: bool  # false for random weights
    known: float  # the fraction of its classes that it was trained on


def inherit_slice(options: Options, provided: Model | None) -> Options:
    """Return `options` with the `slice` of the model to fine-tune, unless they have their own."""
    if options.slice is not None:
        return options
    if provided is None and options.model and options.model.endswith(".safetensors"):
        provided = load_model(options.model)
    return options.model_copy(update={"slice": provided.slice_size}) if provided else options


def create_initial_model(
    options: Options, provided: Model | None, names: tuple[str, ...], samples: Sequence[Sample]
) -> InitialModel:
    """`provided` replaces the file `options.model`."""
    model = remove_calibration(_load_source_model(options, provided, len(names), samples))
    loss = choose_loss(model, options.loss)
    trained = is_trained(model)
    known: Sequence[int | None] = match_names(names, model.names or ()) if trained else [None] * len(names)
    if trained and model.names is None and model.class_count == len(names):
        known = range(len(names))  # only a starting point, and no worse than noise where the order differs
    model = replace_classes(model, known, options.seed)

    corners = np.concatenate([get_targets(sample, model.imgsz, model.preprocessing.resize) for sample in samples])
    sizes = corners[:, 2:4] - corners[:, :2]
    # The other losses' priors are part of the design: each head's suit the size of its cells.
    if loss in (quality_loss, region_loss) and (None in known or compute_anchor_fit(model, sizes) < MIN_ANCHOR_IOU):
        model = fit_anchors(model, sizes)
        if loss is quality_loss:
            heads = (Head.from_kind(h.output, cast(HeadKind, h.kind), h.anchors, SCALE_XY) for h in model.heads)
            model = model.with_heads(tuple(heads))
    low, high = np.quantile([sample.size_hw[1] / sample.size_hw[0] for sample in samples], ASPECT_RATIO_QUANTILES)
    model = replace(
        model.without_provenance(),
        names=names,
        architecture=model.architecture,
        backbone=model.backbone,
        aspect_ratio_range=(float(low), float(high)),
        slice_size=options.slice or None,
    )
    return InitialModel(model, trained, 1 - known.count(None) / len(known))


def _load_source_model(options: Options, provided: Model | None, classes: int, samples: Sequence[Sample]) -> Model:
    settings = options.model_dump(include=ARCHITECTURE_SETTINGS)
    arch_options = {"arch": options.arch, "backbone": options.backbone, **settings}
    if not (provided or options.model) and (options.weights or options.names):
        raise OptionError("--weights and --names describe a model to fine-tune. Pass --model, or omit them.")
    if provided or options.model or all(value is None for value in arch_options.values()):
        require_no_settings(arch_options)
        source = provided or options.model or bundled.DEFAULT
        model = open_model(source, options.weights, options.names, options.imgsz)
        if options.imgsz is None and isinstance(source, str) and source in bundled.SIZES:
            return open_model(model, imgsz=choose_imgsz(samples, max(model.imgsz)))
        return model
    imgsz = options.imgsz or choose_imgsz(samples)
    if options.backbone is None:
        return build_architecture(options.arch or DEFAULT_ARCH, classes, imgsz, seed=options.seed, **settings)
    if options.arch not in (None, "m3"):
        raise OptionError(f"{options.arch} has no ImageNet backbone. Omit --backbone, or use --arch m3.")
    return load_backbone(build_architecture("m3", classes, imgsz, seed=options.seed, **settings), options.backbone)


def choose_imgsz(samples: Sequence[Sample], min_size: int = DEFAULT_IMGSZ) -> int:
    """Return the smallest input size at which each class's median object is detectable, capped by the image size."""
    rows = np.concatenate([get_targets(sample, (MAX_SIDE, MAX_SIDE), "stretch") for sample in samples])
    sides = np.sqrt((rows[:, 2:4] - rows[:, :2]).prod(1))
    smallest = min(np.median(sides[rows[:, 4] == class_id]) for class_id in np.unique(rows[:, 4]))
    required_size = min(MIN_OBJECT_PIXELS / smallest, np.median([max(sample.size_hw) for sample in samples]))
    sizes = [min_size, *(size for size in LARGER_SIZES if size > min_size)]
    return next((size for size in sizes if size >= required_size), sizes[-1])


def load_backbone(model: Model, source: str) -> Model:
    path = _resolve_backbone_path(source)
    try:
        tensors = {name: tensor.float().numpy() for name, tensor in load_file(path).items()}
        pretrained = load_pretrained_weights(model, tensors, get_backbone_names())
    except (OSError, SafetensorError, ModelError) as error:
        raise ModelError(
            f"{path}: not a backbone for this model: {error}. Use {BACKBONE}, with --cm up to 1."
        ) from error
    return replace(pretrained, backbone="MobileNetV4, from ImageNet", has_random_weights=False)


def _resolve_backbone_path(source: str) -> Path:
    local = Path(source)
    if local.exists() or local.suffix == Path(BACKBONE_FILE).suffix:
        return local / BACKBONE_FILE if local.is_dir() else local
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # read as the library loads
    with require_extra("train"):
        from huggingface_hub import hf_hub_download
    try:
        return Path(hf_hub_download(source, BACKBONE_FILE))
    except (OSError, ValueError) as error:
        raise OptionError(
            f"--backbone {source}: there is no such file or directory, and the Hugging Face hub did not return it "
            f"({type(error).__name__}). Check the name, such as {BACKBONE}, "
            f"or download {BACKBONE_FILE} and pass its path."
        ) from error
