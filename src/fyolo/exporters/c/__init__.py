"""The standalone C export: a source file, its header and an example, from a camera frame to boxes."""

import tempfile
from pathlib import Path
from typing import NamedTuple

from fyolo.compiler.layers import Precision
from fyolo.compiler.targets import get_target, list_runnable_targets
from fyolo.exporters.c.codegen import FileNames, generate_sources
from fyolo.exporters.c.verification import VerificationResult, verify_c_export
from fyolo.exporters.output_directory import write_export
from fyolo.files import StrPath
from fyolo.model.model import Model


class CExportReport(NamedTuple):
    target: str
    weight_bytes: int
    workspace_bytes: int
    verification: VerificationResult | None

    @property
    def verdict(self) -> str:
        if self.verification and self.verification.ran:
            return f"Built for {self.target} with {self.verification.compiler}, and checked against the model"
        missing_step = "run" if self.verification else "compile"
        return (
            f"Not checked, as nothing here can {missing_step} C for {self.target}: run the example, which tests itself"
        )

    @property
    def memory(self) -> str:
        flash, ram = f"{_format_kib(self.weight_bytes)} of weights", f"{_format_kib(self.workspace_bytes)} of workspace"
        if self.verification and self.verification.flash_bytes:
            flash += f" and {_format_kib(self.verification.flash_bytes - self.weight_bytes)} of code"
        if self.verification:
            ram += f" and at most {_format_kib(self.verification.stack_bytes)} of stack"
        return f"Flash: {flash}. RAM: {ram}."


def export_c(
    model: Model,
    output_directory: StrPath,
    target: str | None = None,
    precision: Precision = "fp32",
    prefix: str = "fyolo",
) -> CExportReport:
    """Verify the sources, then write them to `output_directory`. The default `target` is this CPU's best."""
    names, resolved_target = FileNames.from_prefix(prefix), get_target(target or list_runnable_targets()[0])
    sources = generate_sources(model, resolved_target, precision, prefix)
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_export(Path(temporary_directory), sources.files)
        verification = verify_c_export(Path(temporary_directory), names, model, resolved_target, precision)
    write_export(Path(output_directory), sources.files)
    return CExportReport(resolved_target.name, sources.weight_bytes, sources.workspace_bytes, verification)


def _format_kib(byte_count: int) -> str:
    return f"{-(-byte_count // 1024):,} KiB"
