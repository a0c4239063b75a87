"""Copying words between a user's array, of any strides, and the SIMD path's own layout."""

from mxemu.kernels.simd.ir import INTEGERS, Function, Value, where

_REGISTER_BYTES = 16


def copier_source(*, large: bool) -> str:
    """A function that copies [outer][lane] words of some size from one strided place to another.

    One for `large` copies transposes in registers, and takes longer to compile.
    """
    function = Function(9)
    target, target_outer, target_lane, source, source_outer, source_lane, outers, lanes, size = (
        function.arguments
    )
    contiguous = target_lane.equals(size) & source_lane.equals(size)
    with function.when(contiguous):
        for outer in function.range(outers):
            (target + outer * target_outer).copy_from(source + outer * source_outer, lanes * size)

    # Otherwise along the axis on which the user's array is denser.
    turn = abs(source_outer) + abs(target_outer) < abs(source_lane) + abs(target_lane)
    turn = (turn | (abs(source_outer) < abs(source_lane)) | lanes.equals(1)) & (outers > 1)
    slow, fast = (where(turn, x, y) for x, y in ((lanes, outers), (outers, lanes)))
    source_slow, source_fast = where(turn, source_lane, source_outer), where(turn, source_outer, source_lane)
    target_slow, target_fast = where(turn, target_lane, target_outer), where(turn, target_outer, target_lane)
    transposes = source_fast.equals(size) & target_slow.equals(size)
    for word in INTEGERS.values():
        edge, chosen = _REGISTER_BYTES // word.size, ~contiguous & size.equals(word.size)
        if large:
            in_squares = transposes & ((slow | fast) & edge - 1).equals(0)
            with function.when(chosen & in_squares):
                for i in function.range(slow, edge):
                    for j in function.range(fast, edge):
                        rows = (source + (i + n) * source_slow + j * word.size for n in range(edge))
                        for n, column in enumerate(_transposed([row.load(word, edge) for row in rows])):
                            (target + (j + n) * target_fast + i * word.size).store(column)
            chosen = chosen & ~in_squares
        with function.when(chosen):
            for i in function.range(slow):
                for j in function.range(fast):
                    value = (source + i * source_slow + j * source_fast).load(word)
                    (target + i * target_slow + j * target_fast).store(value)
    return function.source()


def _transposed(rows: list[Value]) -> list[Value]:
    """Each round moves one bit of a word's row number into its column number, and one back."""
    edge, half = len(rows), len(rows) // 2
    zips = [[lane + side for lane in range(first, first + half) for side in (0, edge)] for first in (0, half)]
    for _ in range(half.bit_length()):
        rows = [rows[i].shuffled(rows[i + half], lanes) for i in range(half) for lanes in zips]
    return rows
