"""`fyolo.load` and `Detector`."""

import math
import sys
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast, overload

import numpy as np
from numpy.typing import ArrayLike

from fyolo.compiler.targets import Target, get_host_target
from fyolo.errors import ImageError, OptionError
from fyolo.files import StrPath
from fyolo.imaging.image_io import ImageSource
from fyolo.model.class_names import Classes, NamesSource, resolve_class_ids
from fyolo.model.graph import Size
from fyolo.model.model import Floats, Model, Pixels
from fyolo.model.opening import ImageSize, is_onnx_path, open_model, suggest_int8
from fyolo.parallel import get_core_count, ordered_map
from fyolo.runtime.detections import Detections
from fyolo.runtime.engines import Engine, load_engine
from fyolo.runtime.engines.exported import is_export, load_export
from fyolo.runtime.frames import Frame, PlanarFrame, to_frame
from fyolo.runtime.image_loader import make_image_loader
from fyolo.runtime.input_size import can_follow_frame
from fyolo.runtime.native import NativeEngine, choose_precision
from fyolo.runtime.pipeline import Boxes, PipelineCache, Settings
from fyolo.runtime.slicing import detect_sliced, validate_slice

if TYPE_CHECKING:
    from fyolo.runtime.stream import StreamDetections, StreamSource
    from fyolo.runtime.tracking import TrackedDetections

ImageInput = ImageSource | Pixels

DEFAULT_CONF, DEFAULT_IOU, DEFAULT_MAX_DET = 0.25, 0.45, 300


def load(
    model: StrPath | Model | None = None,
    weights: StrPath | None = None,
    names: NamesSource | None = None,
    imgsz: ImageSize | None = None,
    engine: str | None = None,
    precision: str | None = None,
    threads: int = 1,
    target: str | None = None,
    preprocess: str | None = None,
) -> Detector:
    """Load a model and compile it for inference.

    Args:
        model: "m3-fast" (the default) or "m3-accurate", which are bundled; a .safetensors model; a Darknet .cfg;
            an ONNX detector; or a .tflite file that `fyolo export` wrote.
        weights: Darknet weights. Default: the .weights file beside the cfg.
        names: Class names: a file, a list, "voc" or "coco".
        imgsz: The network's input size, N or "HxW". Default: the model's own. Unless it is "HxW" or a pair, the
            input's shape follows the aspect ratio of each image, if the model allows that.
        engine: "native", the default, or another runtime, such as "onnxruntime" or "openvino".
        precision: "fp32" or "int8". Default: int8 for a calibrated model.
        threads: The number of threads per image, limited to the number of cores.
        target: The instruction set, such as "avx2". Default: the best that this CPU supports.
        preprocess: An imported model's preprocessing: a family such as "yolox", or settings such as
            "resize=stretch channel_order=bgr". Default: that of the family that the file is recognized as.
    """
    if not isinstance(threads, int | np.integer) or threads < 1:
        raise OptionError(f"threads is {threads!r}. It must be an integer of at least 1.")
    host_target, threads = get_host_target(target), min(int(threads), get_core_count())
    reload = partial(load, imgsz=imgsz, engine=engine, precision=precision, threads=threads, target=target)
    if is_export(model, engine):
        exported_model, runner = load_export(str(model), weights, names, imgsz, engine, precision, threads, preprocess)
        reload = partial(reload, Path(str(model)).absolute(), names=exported_model.names, preprocess=preprocess)
        return Detector(exported_model, lambda _: runner, host_target, reload=reload)
    loaded_model = open_model(model, weights, names, imgsz, preprocess)
    loaded_model.require_weights()
    if is_onnx_path(model) and precision is None:
        suggest_int8(model)
    is_native = engine in (None, "native")

    def create_engine(each: Model) -> Engine:
        if is_native:
            return NativeEngine(each, host_target, precision, threads)
        return load_engine(str(engine), each, precision, threads)

    follows_frame = (imgsz is None or str(imgsz).strip().isdecimal()) and can_follow_frame(loaded_model)
    detector = Detector(loaded_model, create_engine, host_target, threads, follows_frame, partial(reload, loaded_model))
    # Few frames get a letterboxed model's own size, so that is compiled now only if it may reject the options.
    is_valid = is_native and (choose_precision(loaded_model, precision) == "fp32" or loaded_model.calibration)
    if not (is_valid and follows_frame and loaded_model.preprocessing.resize != "stretch"):
        _ = detector.engine
    return detector


class Detector:
    """A loaded model, to call with an image. It is thread-safe, and concurrent calls run in parallel."""

    def __init__(
        self,
        model: Model,
        create_engine: Callable[[Model], Engine],
        target: Target,
        threads: int = 1,
        follows_frame: bool = False,
        reload: Callable[[], Detector] | None = None,
    ) -> None:
        """`create_engine` is called once for each input size. `reload` recreates a pickled detector."""
        self.model, self.target, self.names, self._reload = model, target, model.labels, reload
        self.workers = max(1, get_core_count() // threads)  # concurrent images that keep every core busy
        self._pipelines = PipelineCache(model, create_engine, target, follows_frame)

    @property
    def engine(self) -> Engine:
        """The engine at the model's own input size."""
        return self._pipelines.get_default().engine

    def __reduce__(self) -> tuple[Any, ...]:
        """Machine code is specific to a process, so unpickling loads the model again."""
        if self._reload is None:
            raise OptionError("Only a detector that fyolo.load returned can be pickled.")
        return self._reload, ()

    def __repr__(self) -> str:
        height, width = self.model.imgsz
        return f"<Detector: {len(self.names)} classes at {height}x{width}, {self.engine.name} {self.engine.detail}>"

    @overload
    def __call__(  # type: ignore[overload-overlap]  # `str` and `bytes` are sequences too
        self,
        image: ImageInput | PlanarFrame,
        conf: float = DEFAULT_CONF,
        iou: float = DEFAULT_IOU,
        max_det: float | None = DEFAULT_MAX_DET,
        classes: Classes | None = None,
        pixel_format: str = "bgr",
        slice: int | None = None,
    ) -> Detections: ...

    @overload
    def __call__(
        self,
        image: Sequence[ImageInput],
        conf: float = DEFAULT_CONF,
        iou: float = DEFAULT_IOU,
        max_det: float | None = DEFAULT_MAX_DET,
        classes: Classes | None = None,
        pixel_format: str = "bgr",
        slice: int | None = None,
    ) -> list[Detections]: ...

    def __call__(
        self,
        image: ImageInput | PlanarFrame | Sequence[ImageInput],
        conf: float = DEFAULT_CONF,
        iou: float = DEFAULT_IOU,
        max_det: float | None = DEFAULT_MAX_DET,
        classes: Classes | None = None,
        pixel_format: str = "bgr",
        slice: int | None = None,
    ) -> Detections | list[Detections]:
        """Detect objects in an image, or in a list of images on all cores.

        Args:
            image: A path, encoded bytes, a PIL image or a uint8 array. A list or tuple of them returns a list.
            conf: The confidence threshold. Scores must exceed it.
            iou: The IoU threshold of per-class NMS.
            max_det: The maximum number of boxes per image. None or inf for no limit.
            classes: Keep only these classes, by name or id. Case is ignored, and VOC and COCO names both match.
            pixel_format: The layout of an array: "bgr", "rgb", "bgra", "rgba", "grey", "yuyv", "uyvy" or "nv12".
            slice: Also detect in overlapping windows of this many pixels on a side, on all cores, to find small
                objects. 0 turns that off. Default: the `slice` that the model was trained with, if any.
        """
        settings = self._parse_settings(conf, iou, max_det, classes)
        slice_size = self.model.slice_size if slice is None else validate_slice(slice)
        if isinstance(image, (list, tuple)) and not isinstance(image, PlanarFrame):
            detect = partial(self._detect_image, settings=settings, pixel_format=pixel_format, slice_size=slice_size)
            workers = min(self.workers, len(image))
            return list(ordered_map(detect, image, workers) if workers > 1 else map(detect, image))
        return self._detect_image(cast("ImageInput | PlanarFrame", image), settings, pixel_format, slice_size)

    # The annotations are quoted so that `inspect` can read them although their module is imported lazily.
    def stream(
        self,
        source: "StreamSource | Iterable[StreamSource]",  # noqa: UP037
        conf: float = DEFAULT_CONF,
        iou: float = DEFAULT_IOU,
        max_det: float | None = DEFAULT_MAX_DET,
        classes: Classes | None = None,
        timeout: float = 10,
        retry: float = math.inf,
        pixel_format: str = "bgr",
        slice: int | None = None,
    ) -> "Generator[StreamDetections]":  # noqa: UP037
        """Lazily yield the detections of each image and video frame, in order. A camera yields its newest frame.

        Consecutive cameras in a list run at once.
        `conf`, `iou`, `max_det`, `classes`, `pixel_format` and `slice` are as in `__call__`.

        Args:
            source: An image, a video file, a directory, a glob pattern, a webcam index, an RTSP or HTTP URL,
                "picamera", a Picamera2, or a list or other iterable of these.
            timeout: Seconds without a frame after which a camera or network stream counts as disconnected.
            retry: Seconds to keep reconnecting before raising an error.
        """
        from fyolo.runtime.stream import detect_sources

        class_ids = self._parse_settings(conf, iou, max_det, classes).class_ids
        detect = partial(
            self, conf=conf, iou=iou, max_det=max_det, classes=class_ids, pixel_format=pixel_format, slice=slice
        )
        return detect_sources(detect, source, self.workers, timeout, retry)

    def track(
        self,
        source: "StreamSource | Iterable[StreamSource]",  # noqa: UP037
        conf: float = DEFAULT_CONF,
        iou: float = DEFAULT_IOU,
        max_det: float | None = DEFAULT_MAX_DET,
        classes: Classes | None = None,
        timeout: float = 10,
        retry: float = math.inf,
        pixel_format: str = "bgr",
        slice: int | None = None,
        lines: Mapping[str, ArrayLike] | None = None,
        zones: Mapping[str, ArrayLike] | None = None,
        anchor: Literal["center", "bottom"] = "center",
        fps: float = 25,
    ) -> "Generator[TrackedDetections]":  # noqa: UP037
        """Like `stream`, but yield the confirmed tracks of each frame, with `tracker_id`, `events` and `counts`.

        Args:
            conf: The confidence threshold for confirming a track. Weaker detections can continue one.
            lines: (x1, y1, x2, y2) in pixels, by name. Across a line from left to right, up is "in".
            zones: The corners of polygons in pixels, by name.
            anchor: The point of a box that `lines` and `zones` test.
            fps: The frame rate of consecutive images, which count as one video.
        """
        from fyolo.runtime.tracking import VideoTracker, make_video_detector, track_sources
        from fyolo.tracking.regions import make_regions

        class_ids = self._parse_settings(conf, iou, max_det, classes).class_ids
        detect_videos = make_video_detector(self, conf, iou, max_det, class_ids, slice, timeout, retry)
        make_tracker = partial(VideoTracker, conf, make_regions(lines, zones), anchor)
        return track_sources(detect_videos, source, make_tracker, fps, pixel_format)

    def forward(self, pixels: Pixels) -> list[Floats]:
        """Return the raw heads, each (h, w, c), for `pixels`.

        `pixels` is uint8 RGB (H, W, 3) at the input size. A grayscale model also takes one channel.
        """
        shape = self.model.shapes[0]
        if not isinstance(pixels, np.ndarray) or pixels.dtype != np.uint8 or pixels.shape[:2] != shape[:2]:
            actual = f"{pixels.dtype} {pixels.shape}" if isinstance(pixels, np.ndarray) else type(pixels).__name__
            raise ImageError(f"forward takes uint8 {tuple(shape)}, not {actual}. Call the detector to have it resize.")
        return self.engine.forward(
            np.ascontiguousarray(pixels) if pixels.shape == shape else self.preprocess_image(pixels, "rgb")
        )

    def preprocess_image(self, image: ImageSource | Pixels, pixel_format: str = "bgr") -> Pixels:
        """Return the input of `forward` for `image`."""
        return self._pipelines.get_default().preprocess_frame(to_frame(image, pixel_format))

    def get_model(self, frame_hw: Size) -> Model:
        """Return the model at the input size that a frame of `frame_hw` gets."""
        return self._pipelines.get_for_frame(frame_hw).model

    def get_stages(self, image: ImageSource | Pixels, pixel_format: str = "bgr") -> dict[str, Callable[[], object]]:
        """Return the three stages of an unsliced call as separate functions, for timing on the current thread."""
        frame, settings = to_frame(image, pixel_format), Settings(DEFAULT_CONF, DEFAULT_IOU, DEFAULT_MAX_DET, None)
        return self._pipelines.get_for_frame((frame.height, frame.width)).get_stages(frame, settings)

    def _parse_settings(self, conf: float, iou: float, max_det: float | None, classes: Classes | None) -> Settings:
        max_count = sys.maxsize if max_det is None else max_det
        try:
            is_valid = 0 <= conf <= 1 and 0 <= iou <= 1 and max_count >= 1
        except TypeError:
            is_valid = False
        if not is_valid:
            raise OptionError(
                f"conf ({conf!r}) and iou ({iou!r}) must be from 0 to 1, and max_det ({max_det!r}) at least 1."
            )
        class_ids = None if classes is None else resolve_class_ids(classes, self.names)
        return Settings(conf, iou, int(min(max_count, sys.maxsize)), class_ids)

    def _detect_image(
        self, image: ImageInput | PlanarFrame, settings: Settings, pixel_format: str, slice_size: int | None
    ) -> Detections:
        load_image = make_image_loader(image)
        frame = image if isinstance(image, PlanarFrame) else to_frame(image, pixel_format)
        size_hw = frame.height, frame.width
        if slice_size:
            boxes = detect_sliced(self._detect_frame, frame, settings, slice_size, self.workers)
        else:
            boxes = self._detect_frame(frame, settings)
        return Detections(*boxes, self.names, size_hw, load_image or frame.to_rgb)

    def _detect_frame(self, frame: Frame | PlanarFrame, settings: Settings) -> Boxes:
        return self._pipelines.get_for_frame((frame.height, frame.width))(frame, settings)
