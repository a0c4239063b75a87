"""IEEE arithmetic on this thread, even when a library has switched it to flush-to-zero."""

import ctypes
import sys
from collections.abc import Callable
from functools import cache

_SMALLEST_NORMAL = sys.float_info.min
_EPSILON = sys.float_info.epsilon

# For each processor: LLVM functions that read and write its control register, and the bits of that
# register that select flush-to-zero, denormals-are-zero and a rounding other than to nearest.
_X86 = """
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)
define i64 @exchange(i64 %keep, i64 %set) {
  %slot = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %slot)
  %narrow = load i32, ptr %slot
  %old = zext i32 %narrow to i64
  %kept = and i64 %old, %keep
  %new = or i64 %kept, %set
  %word = trunc i64 %new to i32
  store i32 %word, ptr %slot
  call void @llvm.x86.sse.ldmxcsr(ptr %slot)
  ret i64 %old
}
"""
_ARM = """
declare i64 @llvm.aarch64.get.fpcr()
declare void @llvm.aarch64.set.fpcr(i64)
define i64 @exchange(i64 %keep, i64 %set) {
  %old = call i64 @llvm.aarch64.get.fpcr()
  %kept = and i64 %old, %keep
  %new = or i64 %kept, %set
  call void @llvm.aarch64.set.fpcr(i64 %new)
  ret i64 %old
}
"""
CONTROLS = {"x86_64": (_X86, 0xE040), "aarch64": (_ARM, 0x1C80001), "arm64": (_ARM, 0x1C80001)}


def is_ieee() -> bool:
    """Whether this thread keeps subnormals and rounds to nearest."""
    keeps_subnormals = _SMALLEST_NORMAL / 2 * 2 == _SMALLEST_NORMAL
    return keeps_subnormals and 1 + _EPSILON / 4 == 1 != 1 + _EPSILON * 0.75


@cache
def _control() -> tuple[Callable[[int, int], int], int]:
    from mxemu.kernels.native import compile_function, host

    processor = host().triple.partition("-")[0]
    if processor not in CONTROLS:
        raise RuntimeError(f"mxemu cannot leave flush-to-zero mode on {processor}; switch it off first")
    source, bits = CONTROLS[processor]
    return compile_function(source, "exchange", ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)), bits


class ieee_mode:
    """A context for host floating point whose bits matter: NumPy's included."""

    __slots__ = ("_saved",)

    def __enter__(self) -> None:
        self._saved = None
        if not is_ieee():
            exchange, bits = _control()
            self._saved = exchange(~bits, 0) & bits

    def __exit__(self, *_: object) -> None:
        if self._saved is not None:
            exchange, bits = _control()
            exchange(~bits, self._saved)
