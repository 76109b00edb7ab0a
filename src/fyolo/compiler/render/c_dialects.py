"""The C dialect of each instruction set: how to enable it, and the names of its intrinsics.

`intrinsics` maps a substring of an LLVM intrinsic's name, or an operation and its type, to a C expression. Operations
that are not listed are rendered with the vector extensions.
"""

from typing import NamedTuple

from fyolo.compiler.targets import Target


class Dialect(NamedTuple):
    arch_condition: str  # a preprocessor condition that is true if the compiler targets this architecture
    header: str
    gcc: str  # the features, for each compiler's target attribute
    clang: str
    intrinsics: dict[str, str]
    clang_requirements: tuple[str, str] | None = None  # a macro that only a flag can define, and that flag


def get_dialect(target: Target) -> Dialect:
    match target.arch:
        case "x86_64":
            features = ",".join(target.features)
            arch_condition, header = "defined(__x86_64__)", "immintrin.h"
            if target.vector_bytes == 16:
                arch_condition, header = f"{arch_condition} || defined(__i386__)", "smmintrin.h"
            # In a 32-bit process GCC would compute scalar floats on the x87, which rounds differently.
            return Dialect(arch_condition, header, f"{features},fpmath=sse", features, _get_x86_intrinsics(target))
        case "aarch64" if "dotprod" in target.features:
            requirements = "__ARM_FEATURE_DOTPROD", "-march=armv8.2-a+dotprod"
            return Dialect("defined(__aarch64__)", "arm_neon.h", "arch=armv8.2-a+dotprod", "", _AARCH64, requirements)
        case "aarch64":
            return Dialect("defined(__aarch64__)", "arm_neon.h", "", "", _AARCH64)
        case "armv7":
            requirements = "__ARM_NEON", "-march=armv7-a -mfpu=neon"
            return Dialect("defined(__arm__)", "arm_neon.h", "arch=armv7-a+simd,fpu=neon", "", _ARMV7, requirements)
        case "wasm32":
            return Dialect("defined(__wasm__)", "wasm_simd128.h", "", "", _WASM, ("__wasm_simd128__", "-msimd128"))
    return Dialect("", "", "", "", {})


def _get_x86_intrinsics(target: Target) -> dict[str, str]:
    bits = target.vector_bytes * 8
    mm, cast = "_mm" if bits == 128 else f"_mm{bits}", f"(__m{bits}i)"

    def format_integer_call(name: str, operands: int = 2) -> str:
        return f"{mm}_{name}({', '.join(f'{cast}{{{n}}}' for n in range(operands))})"

    intrinsics = {
        "vpdpbusd": format_integer_call("dpbusd_avx_epi32" if "avxvnni" in target.features else "dpbusd_epi32", 3),
        "pmadd.ub.sw": format_integer_call("maddubs_epi16"),
        "pmadd.wd": format_integer_call("madd_epi16"),
        "packssdw": format_integer_call("packs_epi32"),
        "packuswb": format_integer_call("packus_epi16"),
        "ps2dq": f"{mm}_cvtps_epi32({{0}})",
    }
    if target.fma:
        intrinsics["fma f32"] = f"{mm}_fmadd_ps({{0}}, {{1}}, {{2}})"
    for op in ("min", "max"):
        intrinsics[f"{op} f32"] = f"{mm}_{op}_ps({{0}}, {{1}})"
        intrinsics[f"{op} u8"] = format_integer_call(f"{op}_epu8")
        if "ssse3" not in target.features:
            intrinsics[f"{op} i32"] = format_integer_call(f"{op}_epi32")
    return intrinsics | _X86_BLOCK_INTRINSICS.get(bits, {})


#: Broadcast loads of 16 or 32 bytes to a whole register, and stores of one such block, by register width.
_X86_BLOCK_INTRINSICS = {
    256: {
        "load 16": "_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i_u *){0}))",
        "store 16": "_mm_storeu_si128((__m128i_u *){0}, _mm256_extracti128_si256((__m256i){1}, {2}))",
    },
    512: {
        "load 16": "_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i_u *){0}))",
        "load 32": "_mm512_broadcast_i64x4(_mm256_loadu_si256((const __m256i_u *){0}))",
        "store 16": "_mm_storeu_si128((__m128i_u *){0}, _mm512_extracti32x4_epi32((__m512i){1}, {2}))",
        "store 32": "_mm256_storeu_si256((__m256i_u *){0}, _mm512_extracti64x4_epi64((__m512i){1}, {2}))",
    },
}

_NEON_TYPES = {"f32": "float32x4_t", "u8": "uint8x16_t", "i8": "int8x16_t", "i16": "int16x8_t", "i32": "int32x4_t"}


def _format_neon_call(name: str, *types: str) -> str:
    return f"{name}({', '.join(f'({_NEON_TYPES[type]}){{{n}}}' for n, type in enumerate(types))})"


_NEON = {
    f"{op} {type}": _format_neon_call(f"v{op}q_{type.replace('i', 's')}", type, type)
    for op in ("min", "max")
    for type in _NEON_TYPES
}
for _half in ("low", "high"):
    _NEON |= {
        f"multiply {_half} i8": f"vmull_s8(vget_{_half}_s8((int8x16_t){{0}}), vget_{_half}_s8((int8x16_t){{1}}))",
        f"accumulate {_half} i8": (
            f"vmlal_s8((int16x8_t){{0}}, vget_{_half}_s8((int8x16_t){{1}}), vget_{_half}_s8((int8x16_t){{2}}))"
        ),
        f"accumulate by lane {_half}": (
            f"vmlal_lane_s16((int32x4_t){{0}}, vget_{_half}_s16((int16x8_t){{1}}), "
            "{3} < 4 ? vget_low_s16((int16x8_t){2}) : vget_high_s16((int16x8_t){2}), {3} & 3)"
        ),
    }
_NEON |= {
    "saturate to int16": "vcombine_s16(vqmovn_s32((int32x4_t){0}), vqmovn_s32((int32x4_t){1}))",
    "saturate to uint8": "vcombine_u8(vqmovun_s16((int16x8_t){0}), vqmovun_s16((int16x8_t){1}))",
    "saturate to int8": "vcombine_s8(vqmovn_s16((int16x8_t){0}), vqmovn_s16((int16x8_t){1}))",
}
_AARCH64 = _NEON | {
    "sdot": _format_neon_call("vdotq_s32", "i32", "i8", "i8"),
    "dot by lane": "vdotq_laneq_s32((int32x4_t){0}, (int8x16_t){1}, (int8x16_t){2}, {3})",
    "fma by lane": "vfmaq_laneq_f32((float32x4_t){0}, (float32x4_t){1}, (float32x4_t){2}, {3})",
    "multiply high i8": _format_neon_call("vmull_high_s8", "i8", "i8"),
    "accumulate high i8": _format_neon_call("vmlal_high_s8", "i16", "i8", "i8"),
    "accumulate by lane low": "vmlal_laneq_s16((int32x4_t){0}, vget_low_s16((int16x8_t){1}), (int16x8_t){2}, {3})",
    "accumulate by lane high": "vmlal_high_laneq_s16((int32x4_t){0}, (int16x8_t){1}, (int16x8_t){2}, {3})",
    "add long pairs": _format_neon_call("vpadalq_s16", "i32", "i16"),
    "lowest u32": "(u64v){{{0}}}",
    "saddlp": _format_neon_call("vpaddlq_s16", "i16"),
    "fcvtns": _format_neon_call("vcvtnq_s32_f32", "f32"),
    "fma f32": "vfmaq_f32((float32x4_t){2}, (float32x4_t){0}, (float32x4_t){1})",
}
# ARMv7 NEON flushes denormals to zero, so GCC uses it for floats only through explicit intrinsics.
_ARMV7 = _NEON | {
    **{f"{op} f32": _format_neon_call(f"v{op}q_f32", "f32", "f32") for op in ("add", "sub", "mul")},
    "vpadals": _format_neon_call("vpadalq_s16", "i32", "i16"),
    "fma f32": "vmlaq_f32((float32x4_t){2}, (float32x4_t){0}, (float32x4_t){1})",
    "lowest u32": "vdupq_n_u32({0})",
    "convert f32": _format_neon_call("vcvtq_f32_s32", "i32"),
    "convert i32": _format_neon_call("vcvtq_s32_f32", "f32"),
}
_WASM = {
    "wasm.dot": "wasm_i32x4_dot_i16x8((v128_t){0}, (v128_t){1})",
    "narrow.signed": "wasm_i16x8_narrow_i32x4((v128_t){0}, (v128_t){1})",
    "narrow.unsigned": "wasm_u8x16_narrow_i16x8((v128_t){0}, (v128_t){1})",
}
