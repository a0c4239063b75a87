"""From the ways that programs print a number to a format's words.

A field's length tells hex from binary, and a format's own word from the fp32 word of the same value.
"""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction

import numpy as np

from mxemu.errors import InputError
from mxemu.formats import FP32, FP64, TF32, Array, Format
from mxemu.kernels.convert import Event, convert
from mxemu.kernels.float_mode import ieee_mode
from mxemu.matrices.text import quoted

# What a source left unrecorded about a result, as flags.
ANY_NAN = 1
ANY_ZERO = 2

NOTATIONS = ("auto", "hex", "decimal")
EITHER_ZERO = "+-0"

_HEX = re.compile("(0x)?([0-9a-f]+)")
_BINARY = re.compile("(?:0b)?([01]+)")
_HEX_FLOAT = re.compile(r"[+-]?0x(?=\.?[0-9a-f])([0-9a-f]{0,40})\.?([0-9a-f]{0,40})p([+-]?[0-9]{1,5})")
_DECIMAL = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([ed][+-]?[0-9]+)?")
_INF = re.compile(r"[+-]?(inf(inity)?|∞|1\.#inf0*)")
_NAN = re.compile(r"[+-]?([qs]?nan[qs]?(\(\w*\))?|1\.#(qnan|snan|ind)0*)")
_PLAIN = re.compile(r"[0-9eE.+-]*")


class FieldError(InputError):
    """One of several fields is at fault. The caller knows its line."""

    def __init__(self, index: int, cause: str) -> None:
        super().__init__(cause)
        self.index = index


def _folded(field: str) -> str:
    return field.lower().replace("\N{MINUS SIGN}", "-")


def value_of(field: str, *, decimal: bool = True) -> float | None:
    """The value of a hex-float, Inf, NaN or decimal number, and None for any other text."""
    field = _folded(field)
    if decimal and _DECIMAL.fullmatch(field):
        if math.isinf(value := float(field.replace("d", "e"))):
            raise InputError(f"{quoted(field)} is beyond the range of float64")
        return value
    if match := _HEX_FLOAT.fullmatch(field):
        exact = int(match[1] + match[2], 16) * Fraction(2) ** (int(match[3]) - 4 * len(match[2]))
        with suppress(OverflowError):
            if abs(value := float.fromhex(field)) == exact:
                return value
        raise InputError(f"{quoted(field)} is not exactly a float64")
    special = math.inf if _INF.fullmatch(field) else math.nan if _NAN.fullmatch(field) else None
    return special and math.copysign(special, -1 if field[0] == "-" else 1)


def looks_numeric(field: str) -> bool:
    """Whether a field is a number in some notation, and could not be a name as b8 or face could."""
    field = _folded(field)
    if any(kind.fullmatch(field) for kind in (_DECIMAL, _HEX_FLOAT, _INF, _NAN)):
        return True
    return bool(_HEX.fullmatch(field)) and (field[0].isdigit() or len(field) in (8, 16))


def looks_like_word(field: str, fmt: Format | None, *, short: bool = False) -> bool:
    """Whether a field has the digits of a word of this format, or of any. `short` lets leading zeros go."""
    if not (match := _HEX.fullmatch(field.lower())):
        return False
    lengths = (2 * fmt.dtype.itemsize, 8, fmt.bits) if fmt else (2, 4, 8, 16)
    return short or bool(match[1]) or len(match[2]) in lengths


def parse_values(fields: Sequence[str], decimal: str) -> Array:
    """The float64 values of fields with this decimal mark. Raises FieldError for any other text."""
    # Swapped, so that a point in a file of decimal commas is no number.
    marks = str.maketrans(",.", ".,")
    pointed = [x if "x" in x.lower() else x.translate(marks) for x in fields] if decimal == "," else fields
    # NumPy would also take underscores and other scripts' digits, so it gets only plain fields.
    if _PLAIN.fullmatch("".join(pointed)):
        with suppress(ValueError):
            if np.isfinite(values := np.array(pointed, np.float64)).all():
                return values
    values = np.empty(len(fields))
    for index, field in enumerate(pointed):
        try:
            value = value_of(field)
        except InputError as error:
            raise FieldError(index, str(error)) from None
        if value is None:
            raise FieldError(index, _no_number(fields[index], decimal))
        values[index] = value
    return values


def _no_number(field: str, decimal: str) -> str:
    if not field:
        return "the entry is empty; write 0 or nan"
    cause = f"{quoted(field)} is not a number"
    if re.fullmatch(r"[+-]?\d[\d\s.,']+", field):
        return f"{cause} with {decimal!r} as its decimal mark and no thousands separators"
    return cause + "; with bit patterns, pass --bits (in Python, bits=True)" * looks_like_word(field, None)


def _read_word(field: str, fmt: Format, notation: str) -> tuple[Format, int] | None:
    """A bit pattern and its format, which is `fmt` or fp32."""
    formats = (fmt, FP32) if fmt.bits < 32 and fmt.signed and not fmt.is_integer else (fmt,)
    if notation == "auto" and (binary := _BINARY.fullmatch(field)):
        for candidate in formats:
            if len(binary[1]) in (candidate.bits, 8 * candidate.dtype.itemsize):
                return candidate, int(binary[1], 2)
    if not (digits := _HEX.fullmatch(field)):
        return None
    word, length = int(digits[2][:32], 16), len(digits[2])
    if length == 8 and FP32 in formats:
        return FP32, word
    width = 2 * fmt.dtype.itemsize
    if length == width or (length < width and (digits[1] or notation == "hex" or field == "0")):
        if word >> fmt.bits:
            raise InputError(f"{quoted(field)} is not a word of {fmt}, which has {fmt.bits} bits")
        return fmt, word
    return None


def _read_field(field: str, fmt: Format, notation: str) -> tuple[Format | None, int]:
    """A word and its format. None marks a float64 word that was printed in decimal, and so is inexact."""
    folded = _folded(field)
    if fmt.is_integer and notation == "decimal":
        if not re.fullmatch(r"[+-]?[0-9]{1,11}", folded) or not fmt.smallest <= int(folded) <= fmt.largest:
            raise InputError(f"{quoted(field)} is not a value of {fmt}")
        return fmt, int(folded) % (1 << fmt.bits)
    if not fmt.is_integer and (value := value_of(folded, decimal=notation == "decimal")) is not None:
        return FP64 if "x" in folded else None, int(np.float64(value).view(np.uint64))
    if notation == "decimal":
        raise InputError(f"{quoted(field)} is not a decimal number")
    if word := _read_word(folded, fmt, notation):
        return word
    raise InputError(
        f"{quoted(field)} is no {fmt} word ({2 * fmt.dtype.itemsize} hex or {fmt.bits} binary digits)"
        + " and no hex-float such as 0x1.8p+1" * (not fmt.is_integer)
    )


def parse_words(fields: Sequence[str], fmt: Format, notation: str = "auto") -> Array:
    """The words of fields in any notation. Raises FieldError for one that the format cannot hold."""
    # tf32 travels as a whole fp32 word, which the chip truncates.
    return _parse(fields, FP32 if fmt is TF32 else fmt, notation)[0]


def parse_results(fields: Sequence[str], fmt: Format, notation: str = "auto") -> tuple[Array, Array]:
    """The words of results, and `Tiles.unknown`. A NaN that is not the format's own word has no payload."""
    zeros = np.array([field == EITHER_ZERO for field in fields])
    words, converted = _parse(["0" if field == EITHER_ZERO else field for field in fields], fmt, notation)
    unknown = (ANY_NAN * (converted & fmt.is_nan(words)) + ANY_ZERO * zeros).astype(np.uint8)
    return words, unknown


def _parse(fields: Sequence[str], fmt: Format, notation: str) -> tuple[Array, Array]:
    """The words, and which of them were converted from another format. Each distinct field is read once."""
    distinct: dict[str, int] = {}
    inverse = np.array([distinct.setdefault(field, len(distinct)) for field in fields], np.intp)
    read: list[tuple[Format | None, int]] = []
    try:
        with ieee_mode():
            read.extend(_read_field(field, fmt, notation) for field in distinct)
    except InputError as error:
        raise FieldError(int(np.argmax(inverse == len(read))), str(error)) from None
    words = np.array([word for _, word in read], np.uint64)
    for source in (FP32, FP64, None):
        if source is not fmt and (chosen := [i for i, entry in enumerate(read) if entry[0] is source]):
            words[chosen], events = convert(words[chosen], source or FP64, fmt, "rne")
            if faults := [i for event, i in events.items() if source or event is not Event.INEXACT]:
                index = int(np.argmax(inverse == chosen[min(faults)]))
                reading = ", read as an fp32 word," if source is FP32 else ""
                raise FieldError(index, f"{quoted(fields[index])}{reading} is not a value of {fmt}")
    converted = np.array([source is not fmt for source, _ in read], bool)
    return words.astype(fmt.word_dtype)[inverse], converted[inverse]


def checked_words(array: Array, fmt: Format, name: str) -> Array:
    """An array that a file gives as words, once it is known to hold words of this format."""
    if array.dtype.kind != "u" or array.itemsize != fmt.word_dtype.itemsize:
        raise InputError(f"{name} holds {array.dtype}, and words of {fmt} are {fmt.word_dtype}")
    if array.size and fmt.bits % 8 and (largest := int(array.max())) >> fmt.bits:
        raise InputError(f"{name} holds {largest:#x}, and words of {fmt} have {fmt.bits} bits")
    return array.astype(fmt.word_dtype, copy=False)
