"""`fyolo.export`: run the exporter of a format. Each is imported only when selected, as some need an extra."""

from dataclasses import dataclass
from pathlib import Path

from fyolo.compiler.layers import Precision
from fyolo.exporters.options import ExportOptions, Format, choose_output_path, parse_format, validate_options
from fyolo.files import StrPath
from fyolo.model.class_names import NamesSource
from fyolo.model.graph import Size
from fyolo.model.model import Model
from fyolo.model.opening import ImageSize, open_model
from fyolo.runtime.native import choose_precision

_DEFAULT_PRECISIONS = {Format.onnx: "fp32", Format.edgetpu: "int8"}  # these override the model's own default


@dataclass(frozen=True)
class ExportResult:
    """The file or directory that an export wrote, the input that it takes, and how far it was verified."""

    path: Path
    precision: Precision
    imgsz: Size  # height and width of the network's input
    resize: str  # the resize rule, such as "letterbox"
    verified: bool  # whether it ran here and matched the model; False if the tools for that are not installed
    verdict: str  # describes the verification
    messages: list[str]  # warnings, and a C export's memory use


def export(
    model: StrPath | Model | None = None,
    format: str = "onnx",
    out: StrPath | None = None,
    *,
    precision: str | None = None,
    nms: bool = False,
    raw: bool = False,
    conf: float | None = None,
    iou: float | None = None,
    max_det: int | None = None,
    target: str | None = None,
    prefix: str | None = None,
    weights: StrPath | None = None,
    names: NamesSource | None = None,
    imgsz: ImageSize | None = None,
    preprocess: str | None = None,
) -> ExportResult:
    """Export a model for another runtime and verify it against the original, as `fyolo export` does.

    Args:
        model: As in `fyolo.load`, like `weights`, `names`, `imgsz` and `preprocess`.
        format: "onnx", "tflite" or "edgetpu", which write a file; "web" or "c", which write a directory.
        out: Default: the model's name, in the current directory, unless that already exists.
        precision: "fp32" or "int8". Default: fp32 for ONNX; otherwise int8 for a calibrated model.
        nms: For ONNX: include NMS, with the thresholds `conf` (0.25), `iou` (0.45) and `max_det` (300).
        raw: Output the raw heads, as TFLite and Edge TPU exports always do.
        target: For C: the instruction set. Default: the best that this CPU supports.
        prefix: For C: the prefix of every symbol and file name. Default: "fyolo".
    """
    nms_options = {"conf": conf, "iou": iou, "max_det": max_det}
    thresholds = {name: value for name, value in nms_options.items() if value is not None}
    options = ExportOptions(parse_format(format), precision, nms, raw, thresholds, target, prefix)
    validate_options(options)
    loaded_model = open_model(model, weights, names, imgsz, preprocess)
    path = choose_output_path(None if isinstance(model, Model) else model, options.format) if out is None else Path(out)
    return _run_exporter(loaded_model, path, options)


def _run_exporter(model: Model, path: Path, options: ExportOptions) -> ExportResult:
    precision = choose_precision(model, options.precision or _DEFAULT_PRECISIONS.get(options.format))
    verified, verdict = True, "Checked against the model"
    messages: list[str] = []
    if options.format == Format.web:
        from fyolo.exporters.web import export_web

        if not export_web(model, path, precision):
            verified, verdict = False, "Not checked, as that requires Node 26 or later"
    elif options.format == Format.c:
        from fyolo.exporters.c import export_c

        report = export_c(model, path, options.target, precision, "fyolo" if options.prefix is None else options.prefix)
        verified = report.verification is not None and report.verification.ran
        verdict, messages = report.verdict, [report.memory]
    elif options.format == Format.edgetpu:
        from fyolo.exporters.edgetpu import export_edgetpu

        verdict, messages = export_edgetpu(model, path)
    elif options.format == Format.onnx:
        from fyolo.exporters.onnx import export_onnx
        from fyolo.interchange.onnx import Nms, Outputs

        outputs: Outputs = Nms(**options.thresholds) if options.nms else "raw" if options.raw else "decoded"
        export_onnx(model, path, outputs, precision)
    else:
        from fyolo.exporters.tflite import export_tflite

        export_tflite(model, path, precision)
    return ExportResult(path, precision, model.imgsz, model.preprocessing.resize, verified, verdict, messages)
