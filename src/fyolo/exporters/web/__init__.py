"""The export for browsers and Node: the compiled model, an ES module that runs it, and a page that shows it."""

from pathlib import Path

from fyolo.compiler.layers import Precision
from fyolo.exporters.output_directory import write_export
from fyolo.exporters.web.verification import find_node, verify_in_node
from fyolo.exporters.web.wasm import compile_wasm
from fyolo.files import StrPath
from fyolo.model.model import Model

STATIC_DIRECTORY = Path(__file__).parent / "static"


def build_web_files(model: Model, precision: Precision) -> dict[str, bytes]:
    """Return the content of each file of the site, by name."""
    model.require_weights()
    static = {path.name: path.read_bytes() for path in sorted(STATIC_DIRECTORY.glob("[!.]*"))}
    return static | {"model.wasm": compile_wasm(model, precision)}


def export_web(model: Model, output_directory: StrPath, precision: Precision) -> bool:
    """Write the site to `output_directory`. Return whether it was verified, which requires Node."""
    files, node = build_web_files(model, precision), find_node()
    if node:
        verify_in_node(node, files, model, precision)
    write_export(Path(output_directory), files)
    return node is not None
