"""The C code around the rendered functions: compiler settings, types and macros."""

from collections.abc import Iterator

from fyolo.compiler.render.c_dialects import get_dialect
from fyolo.compiler.targets import Target

_CHECKS = """\
#if !defined(__clang__) && __GNUC__ < 9
#error "This file needs Clang, or GCC 9 or later."
#endif
#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "This file needs a little-endian CPU."
#endif
#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__
#error "Compile this file without -ffast-math and -Ofast, which change its results."
#endif
"""

# Kernels are already tiled, unrolled and scheduled. Each disabled pass would rearrange them until they spill.
_GCC_OPTIONS = "O2 fp-contract=off no-tree-pre no-tree-ter no-tree-reassoc no-tree-vectorize no-schedule-insns"

_SUPPRESSED_WARNINGS = """\
#pragma GCC diagnostic push
#ifdef __cplusplus /* where GCC 12 warns of its own intrinsics */
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif"""

_MACROS = """\
#define AT(type, pointer) (*(loose_##type *)(pointer))
#define BLEND(type, mask, a, b) (type)(((u8v)(mask) & (u8v)(a)) | (~(u8v)(mask) & (u8v)(b)))
#ifdef __clang__
#define KERNEL static __attribute__((noinline, min_vector_width({bits}))) void
#define HOLD __asm__ volatile
#define LOOP _Pragma("clang loop unroll(disable) vectorize(disable)") do
#if {bits} > 128 /* Clang would merge the steps of a shuffle, and then find worse ones. */
#define OPAQUE(x) ({{ __typeof__(x) v = x; __asm__("" : "+v"(v)); v; }})
#else
#define OPAQUE(x) x
#endif
#define SHUFFLE2(type, a, b, ...) __builtin_shufflevector(OPAQUE(a), OPAQUE(b), __VA_ARGS__)
#define SHUFFLE1(type, a, ...) __builtin_shufflevector(OPAQUE(a), a, __VA_ARGS__)
#else
#define KERNEL static __attribute__((noipa)) void
#define HOLD if (0) __asm__ /* GCC keeps the order by itself, and would copy each operand. */
#define LOOP _Pragma("GCC unroll 1") do
#define SHUFFLE2(type, a, b, ...) __builtin_shuffle(a, b, (type){{__VA_ARGS__}})
#define SHUFFLE1(type, a, ...) __builtin_shuffle(a, (type){{__VA_ARGS__}})
#endif
#define X1(x) x
"""


def render_prelude(target: Target) -> str:
    return "\n".join([_CHECKS, *_render_settings(target), "", *_render_definitions(target), ""])


def render_epilogue(target: Target) -> str:
    """Restore the compiler's settings, so that any following code is built for its default CPU."""
    pop = "#pragma clang attribute pop\n" * bool(get_dialect(target).clang)
    return f"#ifdef __clang__\n{pop}#else\n#pragma GCC diagnostic pop\n#pragma GCC pop_options\n#endif\n"


def _render_settings(target: Target) -> Iterator[str]:
    dialect = get_dialect(target)
    if dialect.arch_condition:
        yield f"#if !({dialect.arch_condition})"
        yield f'#error "This is for {target.name}. Use a compiler for that CPU, or export again with --target."'
        yield "#endif"
    else:
        yield "#if __FLT_EVAL_METHOD__ == 2"
        yield '#error "The x87 rounds floats otherwise. Add -msse2 -mfpmath=sse, or export again with --target ssse3."'
        yield "#endif"
    if dialect.clang_requirements:
        macro, flags = dialect.clang_requirements
        yield f'#if defined(__clang__) && !defined({macro})\n#error "Clang needs {flags} for this file."\n#endif'
    yield "#include <stddef.h>\n#include <stdint.h>"
    yield "#ifndef __clang__\n#pragma GCC push_options"
    yield "#pragma GCC optimize({})".format(", ".join(f'"{option}"' for option in _GCC_OPTIONS.split()))
    yield _SUPPRESSED_WARNINGS
    if dialect.gcc:
        yield f'#pragma GCC target("{dialect.gcc}")'
    yield "#endif"
    if dialect.header:
        yield f"#include <{dialect.header}>"
    yield "#ifdef __clang__\n#pragma clang fp contract(off)"
    if dialect.clang:
        yield f'#pragma clang attribute push(__attribute__((target("{dialect.clang}"))), apply_to = function)'
    yield "#endif"


def _render_definitions(target: Target) -> Iterator[str]:
    yield "typedef uint8_t *ptr;"
    scalars = {f"{kind[0]}{bits}": f"{kind}{bits}_t" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
    for name, standard in (scalars | {"f32": "float"}).items():
        yield f"typedef {standard} {name}, {name}v __attribute__((vector_size({target.vector_bytes})));"
        if not name.startswith("i"):
            yield from (f"typedef {t} loose_{t} __attribute__((aligned(1), may_alias));" for t in (name, f"{name}v"))
    yield _MACROS.format(bits=target.vector_bytes * 8).rstrip()
    yield from (f"#define X{2 * n}(x) X{n}(x), X{n}(x)" for n in (1, 2, 4, 8, 16, 32))
    for to, source in (("f32", "u32"), ("u32", "f32")):
        body = f"{to} y; __builtin_memcpy(&y, &x, 4); return y;"
        yield f"static inline __attribute__((always_inline, unused)) {to} as_{to}({source} x) {{ {body} }}"
