"""The CPU targets. A target is only data: no kernel refers to one by name."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fyolo.compiler import intrinsics as isa
from fyolo.compiler.host_features import get_host_arch, get_host_features
from fyolo.errors import OptionError


class InstructionOrder(NamedTuple):
    """How strictly a tile's multiply-adds keep their order. See `kernels.instruction_scheduling`."""

    batch: int  # LLVM may reorder this many at a time; 0 means all
    overlapped: bool = False  # software pipelining: each lags one step, so that no add stalls on its own product


UNCONSTRAINED, IN_ORDER, OVERLAPPED = InstructionOrder(0), InstructionOrder(1), InstructionOrder(1, overlapped=True)


@dataclass(frozen=True, repr=False)
class Target:
    name: str
    arch: str  # the first part of an LLVM triple; empty for the host's architecture
    features: tuple[str, ...]  # required CPU features, by their LLVM names
    vector_bytes: int
    registers: int
    fma: bool
    dot: isa.DotProduct = field(compare=False)
    round: isa.Round = field(compare=False, default=isa.round_by_adding)
    pack: isa.Pack = field(compare=False, default=isa.pack_by_clamping)
    optional_features: tuple[str, ...] = ()  # used if the host has them
    by_lane: bool = False  # whether a multiply of floats can take one lane of a register, with no broadcast
    #: Whether to compute all of a tile's results before storing any. LLVM moves no load above a store, which stalls
    #: an in-order core, but waiting needs many registers.
    defers_stores: bool = False
    fp32_order: InstructionOrder = UNCONSTRAINED
    int8_order: InstructionOrder = UNCONSTRAINED

    @property
    def lanes(self) -> int:
        """The number of 32-bit lanes in a vector."""
        return self.vector_bytes // 4

    def __repr__(self) -> str:
        return f"{self.name}({self.arch} {','.join(self.features)})"


def _create_x86_target(
    name: str,
    features: str,
    vector_bytes: int,
    registers: int,
    dot: isa.DotProduct,
    order: InstructionOrder,
    optional_features: str = "",
) -> Target:
    required_features, fma = tuple(features.split()), "fma" in features
    target = Target(name, "x86_64", required_features, vector_bytes, registers, fma, dot, isa.round_x86, isa.pack_x86)
    return replace(target, optional_features=tuple(optional_features.split()), fp32_order=order, int8_order=order)


def _create_aarch64_target(name: str, features: str, dot: isa.DotProduct, int8_order: InstructionOrder) -> Target:
    required_features = tuple(features.split())
    return Target(
        name,
        "aarch64",
        required_features,
        16,
        32,
        True,
        dot,
        isa.round_aarch64,
        by_lane=True,
        defers_stores=True,
        int8_order=int8_order,
    )


#: Fastest first.
TARGETS = {
    target.name: target
    for target in (
        _create_x86_target(
            "avx512", "avx512f avx512bw avx512dq avx512vl avx512vnni fma", 64, 32, isa.VNNI, UNCONSTRAINED, "avx512vbmi"
        ),
        _create_x86_target("avx2-vnni", "avx2 avxvnni fma", 32, 16, isa.VNNI, IN_ORDER),
        _create_x86_target("avx2", "avx2 fma", 32, 16, isa.PMADDUBSW, IN_ORDER),
        _create_x86_target(
            "sse4", "sse4.1", 16, 16, isa.PMADDUBSW, OVERLAPPED
        ),  # Silvermont runs vector instructions in order
        _create_x86_target("ssse3", "ssse3", 16, 8, isa.PMADDUBSW, IN_ORDER),  # eight registers, as in a 32-bit process
        _create_aarch64_target("neon-dot", "neon dotprod", isa.SDOT, IN_ORDER),
        _create_aarch64_target(
            "neon", "neon", isa.SMLAL, InstructionOrder(batch=8)
        ),  # enough to interleave for the Cortex-A53
        Target("armv7", "armv7", ("neon",), 16, 16, False, isa.VMLAL, fp32_order=IN_ORDER, int8_order=IN_ORDER),
        Target(
            "wasm", "wasm32", ("simd128",), 16, 15, False, isa.WASM_DOT, pack=isa.pack_wasm
        ),  # a browser reserves one register
        Target("generic", "", (), 16, 16, False, isa.PLAIN_DOT),
    )
}


def get_target(name: str) -> Target:
    if name not in TARGETS:
        raise OptionError(f"Unknown target {name!r}. Choose from {', '.join(TARGETS)}.")
    return TARGETS[name]


def get_host_target(name: str | None = None) -> Target:
    """Return the target `name` (default: the fastest that this CPU supports), for code that runs in this process."""
    runnable = list_runnable_targets()
    target = get_target(name or runnable[0])
    if target.name not in runnable:
        raise OptionError(f"This CPU cannot run the target {target.name}. Supported targets: {', '.join(runnable)}.")
    present = tuple(feature for feature in target.optional_features if feature in get_host_features())
    return replace(target, features=target.features + present)


def list_runnable_targets() -> list[str]:
    return [
        name
        for name, target in TARGETS.items()
        if target.arch in ("", get_host_arch()) and get_host_features().issuperset(target.features)
    ]
