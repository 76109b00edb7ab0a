"""Third-party runtimes as engines. Each is a module that is imported on demand, and defines:

- `PRECISIONS`;
- `convert_model(model, precision)`, which returns a serialized network;
- `read_export(export)`, which returns an exported file's model, precision and serialized network;
- `Runner(network, precision, threads)`, the `Engine`. For ONNX, it also has `run_network`.
"""

from importlib import import_module
from typing import Protocol

from fyolo.errors import OptionError
from fyolo.model.model import Floats, Model, Pixels
from fyolo.runtime.native import choose_precision

ENGINES = ("onnxruntime", "openvino", "litert")


class Engine(Protocol):
    name: str
    detail: str  # the target or version and the precision, such as "avx512 fp32"

    def forward(self, pixels: Pixels) -> list[Floats]:
        """Return the raw heads, each (h, w, c), for C-contiguous `pixels` of the input shape. Thread-safe."""
        ...


def load_engine(name: str, model: Model, precision: str | None = None, threads: int = 1) -> Engine:
    if name not in ENGINES:
        raise OptionError(f"There is no engine {name!r}. Choose from: native, {', '.join(ENGINES)}.")
    module = import_module(f"{__name__}.{name}")
    precision = precision or choose_precision(model, None)
    if precision not in module.PRECISIONS:
        raise OptionError(f"The {name} engine has no precision {precision!r}. Choose {' or '.join(module.PRECISIONS)}.")
    engine: Engine = module.Runner(module.convert_model(model, precision), precision, threads)
    return engine
