"""The model variants and runtimes of a study, and the presets that list them.

A variant is an architecture at one input size. A runtime is an engine at one precision.
"""

import hashlib
import inspect
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

from pydantic import TypeAdapter, ValidationError

from fyolo.errors import ModelError, OptionError
from fyolo.model import bundled
from fyolo.model.architectures import ARCHITECTURES, DEFAULT_IMGSZ, build_architecture
from fyolo.model.architectures.weight_init import replace_classes
from fyolo.model.class_names import validate_class_count
from fyolo.model.file import serialize_stable_description
from fyolo.model.graph import Size
from fyolo.model.model import Model
from fyolo.model.opening import ImageSize, open_model, parse_imgsz

_SIZES = (128, 224, 416)
_FASTER_YOLO_LITE_MODELS = ("m1 cm=1 dw=1", "m1 cm=0.5 dw=4", "m2 cm=1 dw=4", "m2 cm=0.5 dw=4")
_BASELINES = (
    "yolo-lite",
    "tiny-yolov3",
    "tiny-yolov4",
    "mobilenetv1-yolov4 cm=0.25",
    "mobilenetv2-ssd",
    "mobilenetv2-ssd cm=0.25",
)

DEFAULT_PRESET = "small"
PRESETS: dict[str, dict[str, tuple[int, ...]]] = {
    "small": dict.fromkeys((*_FASTER_YOLO_LITE_MODELS, bundled.DEFAULT), _SIZES),
    # As the first paper's table IV describes them. Its other trials change layers, and exist only as cfg files.
    "yolo-lite": {
        "tiny-yolov2": (208, 416),  # trial 2, and the starting point
        "yolo-lite batch_norm=true": (224,),  # trial 3
        "yolo-lite": (112, 224, 300, 416),  # trials 11, 3 without batch norm, 9 and 10
        "yolo-lite batch_norm=true activation=relu": (224,),  # trial 6
        "mobilenetv1-ssd": (300,),  # the baseline in its table VIII
    },
    "faster-yolo-lite": dict.fromkeys(_BASELINES, _SIZES) | dict.fromkeys(_FASTER_YOLO_LITE_MODELS, (224,)),
}


DEFAULT_CLASS_COUNT = 20
MAX_NAME_LENGTH = 60  # characters of a variant's name that its file names include
# Settings come last, and only `names` and `backbone` take a path, so a model's path may contain spaces and "=".
_SETTINGS_PATTERN = re.compile(r"(\s+(names|backbone)=\S*|\s+[\w-]+=[^\s/\\]*)*\s*$")


class Runtime(NamedTuple):
    engine: str
    precision: str

    def __str__(self) -> str:
        return f"{self.engine} {self.precision}"


@dataclass(frozen=True)
class Variant:
    source: str  # an architecture, a bundled model, or the absolute path of a model or cfg
    imgsz: Size
    settings: dict[str, Any] = field(default_factory=dict)
    digest: str | None = None  # of the model in `source`, so that results are keyed by content, not by path

    @property
    def formatted_settings(self) -> list[str]:
        """The settings in command-line syntax."""
        return [f"{name}={_format_setting(value)}" for name, value in self.settings.items()]

    @property
    def size(self) -> str:
        height, width = self.imgsz
        return str(height) if height == width else f"{height}x{width}"

    @property
    def slug(self) -> str:
        """The variant's unique key, and the stem of its file names."""
        name = _get_file_name(self.source) if self.digest else "-".join([self.source, *self.formatted_settings])
        digest = self.digest or (hashlib.sha256(name.encode()).hexdigest()[:8] if len(name) > MAX_NAME_LENGTH else "")
        return sanitize_filename(f"{name[:MAX_NAME_LENGTH]}-{digest}-{self.size}")

    def load_model(self) -> Model:
        """Load the model to fine-tune from `source`, at `imgsz`."""
        model = open_model(self.source, names=self.settings.get("names"))
        if _compute_model_digest(model) != self.digest:
            raise ModelError(f"{self.source} has changed since it was added to the study. Pass it again with --arch.")
        return open_model(model, imgsz=self.imgsz)

    def build_untrained(self, class_count: int | None) -> Model:
        """Return a model of the trained one's shape. If `class_count` is None, an existing model keeps its classes."""
        if not self.digest:
            layer_settings = {name: value for name, value in self.settings.items() if name != "backbone"}
            return build_architecture(self.source, class_count or DEFAULT_CLASS_COUNT, self.imgsz, **layer_settings)
        model = self.load_model()
        if class_count or model.weights is None:
            return replace_classes(model, [None] * validate_class_count(class_count or model.class_count), seed=0)
        return model


def parse_variants(text: str, sizes: Sequence[ImageSize]) -> list[Variant]:
    """Parse "m1 cm=0.5 dw=4", or a model's name or path, into one variant per size, or one at its default size."""
    source = _SETTINGS_PATTERN.sub("", text, count=1)
    provided_settings = {
        name.replace("-", "_"): value for name, value in re.findall(r"(\S+?)=(\S*)", text[len(source) :])
    }
    source = source.strip()
    if source in ARCHITECTURES:
        variant = Variant(source, parse_imgsz(DEFAULT_IMGSZ), _parse_settings(source, provided_settings))
    else:
        variant = _load_variant(source, provided_settings)
    return resize_variants([variant], sizes) if sizes else [variant]


def resize_variants(variants: Iterable[Variant], sizes: Sequence[ImageSize]) -> list[Variant]:
    return [replace(variant, imgsz=parse_imgsz(size)) for variant in variants for size in sizes]


def deduplicate_variants(variants: Iterable[Variant]) -> list[Variant]:
    return list({variant.slug: variant for variant in variants}.values())


def get_titles(variants: Sequence[Variant]) -> dict[str, str]:
    """Return each variant's display name, by slug. Different files with the same name get their digest appended."""
    titles = {
        variant.slug: " ".join([_get_file_name(variant.source), *variant.formatted_settings]) for variant in variants
    }
    title_counts = Counter(title for title, _ in {(titles[variant.slug], variant.digest) for variant in variants})
    return {
        variant.slug: titles[variant.slug] + f" ({variant.digest})" * (title_counts[titles[variant.slug]] > 1)
        for variant in variants
    }


def sanitize_filename(text: str) -> str:
    return re.sub(r"[^a-z0-9._]+", "-", text.lower().replace("=", "")).strip("-.")


def _parse_settings(arch: str, provided_settings: dict[str, str]) -> dict[str, Any]:
    """Return typed settings in signature order, without defaults, so that equivalent inputs give equal variants."""
    function = ARCHITECTURES[arch]
    hints, parameters = get_type_hints(function), list(inspect.signature(function).parameters.values())[1:]
    supported = {parameter.name: (hints[parameter.name], parameter.default) for parameter in parameters}
    supported |= {"grey": (bool, False), "backbone": (str, None)}  # options of `fyolo train`, not of the function
    for name in (name for name in provided_settings if name not in supported):
        raise OptionError(f"{arch} has no setting '{name}'. Choose from: {', '.join(supported)}.")
    settings = {}
    for name, (annotation, default) in supported.items():
        try:
            if (
                name in provided_settings
                and (value := TypeAdapter(annotation).validate_python(provided_settings[name])) != default
            ):
                settings[name] = value
        except ValidationError as error:
            raise OptionError(f"{arch} {name}={provided_settings[name]}: {error.errors()[0]['msg']}.") from None
    return settings


def _load_variant(source: str, provided_settings: dict[str, str]) -> Variant:
    path = Path(source).expanduser()
    source = str(path.absolute()) if path.is_file() else source
    try:
        model = open_model(source, names=provided_settings.get("names"))
    except ModelError:
        if path.suffix[1:].isalpha() or path.is_file():
            raise
        raise OptionError(
            f"Unknown architecture or model '{source}'. Pass a model, a Darknet .cfg, or one of "
            f"{', '.join(ARCHITECTURES)}, with any settings after it, as in 'm1 cm=0.5 dw=4'."
        ) from None
    for name in (name for name in provided_settings if name != "names"):
        raise OptionError(f"{source} has a fixed architecture. Omit '{name}'; its only setting is 'names'.")
    return Variant(source, model.imgsz, provided_settings, _compute_model_digest(model))


def _compute_model_digest(model: Model) -> str:
    """Hash the description and weights. Saved studies contain this digest, so its definition must not change."""
    digest = hashlib.sha256(serialize_stable_description(model).encode())
    for _, tensor in sorted((model.weights or {}).items()):
        digest.update(tensor.tobytes())
    return digest.hexdigest()[:8]


def _get_file_name(source: str) -> str:
    return re.split(r"[/\\]", source)[-1]  # the path may be from another operating system


def _format_setting(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value).removesuffix(".0")
