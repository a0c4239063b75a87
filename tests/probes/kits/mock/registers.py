"""What each register of each lane holds, from the vendors' side. It shares nothing with layout.h.

NVIDIA's figures are those of CUTLASS's CuTe traits, and AMD's those of its matrix instruction calculator
(CDNA1 to 3) and of its emulator rocjitsu (CDNA4).
"""

import numpy as np

_QUADS = (4, 8)
_WARPGROUP = (4, 8, 4)

# (rows, columns, columns per register): the sizes and strides of a lane's number, then of an item's.
# They add up to row + rows * column. B is listed with its columns as rows.
_NVIDIA = {
    (8, 4, 1): (_QUADS, (8, 1), (1,), (0,)),
    (8, 8, 1): (_QUADS, (8, 1), (2,), (32,)),
    (8, 16, 1): (_QUADS, (8, 1), (4,), (32,)),
    (8, 8, 2): (_QUADS, (16, 1), (2,), (8,)),
    (8, 16, 2): (_QUADS, (16, 1), (2, 2), (8, 64)),
    (8, 16, 4): (_QUADS, (32, 1), (4,), (8,)),
    (8, 32, 4): (_QUADS, (32, 1), (4, 2), (8, 128)),
    (8, 64, 8): (_QUADS, (64, 1), (8, 2), (8, 256)),
    (16, 4, 1): (_QUADS, (16, 1), (2,), (8,)),
    (16, 8, 1): (_QUADS, (16, 1), (2, 2), (8, 64)),
    (16, 16, 1): (_QUADS, (16, 1), (2, 4), (8, 64)),
    (16, 8, 2): (_QUADS, (32, 1), (2, 2), (16, 8)),
    (16, 16, 2): (_QUADS, (32, 1), (2, 2, 2), (16, 8, 128)),
    (16, 16, 4): (_QUADS, (64, 1), (4, 2), (16, 8)),
    (16, 32, 4): (_QUADS, (64, 1), (4, 2, 2), (16, 8, 256)),
    (16, 64, 8): (_QUADS, (128, 1), (8, 2, 2), (16, 8, 512)),
    (64, 8, 1): (_WARPGROUP, (64, 1, 16), (2, 2), (8, 256)),
    (64, 8, 2): (_WARPGROUP, (128, 1, 16), (2, 2), (64, 8)),
    (64, 16, 2): (_WARPGROUP, (128, 1, 16), (2, 2, 2), (64, 8, 512)),
    (64, 32, 4): (_WARPGROUP, (256, 1, 16), (4, 2, 2), (64, 8, 1024)),
}


def lane_count(unit):
    return 64 if unit.instruction.startswith("v_mfma") else 128 if unit.instruction == "wgmma" else 32


def slot_bits(unit, fmt):
    return 4 if unit.instruction == "mma.sync.m16n8k64" and fmt.bits == 4 else max(fmt.bits, 8)


def dimensions(unit, matrix):
    m, n, k = unit.shape
    return {"a": (m, k), "b": (n, k)}.get(matrix, (m, n))


def elements(unit, matrix):
    """The block, row and column of each slot of a tile, lane after lane. B's row is its column."""
    rows, columns = dimensions(unit, matrix)
    bits = slot_bits(unit, getattr(unit, f"{matrix}_format"))
    slots = np.arange(unit.blocks * rows * columns)
    if unit.instruction == "wmma":
        return 0 * slots, *np.divmod(slots, columns)
    if unit.instruction == "wgmma" and matrix == "b":
        # Core matrices of 8 rows by 16 bytes, a leading byte offset of 128 apart.
        address = slots * bits // 8
        return 0 * slots, address % 128 // 16, (address // 128 * 16 + address % 16) * 8 // bits
    lane, item = np.divmod(slots, len(slots) // lane_count(unit))
    if unit.instruction.startswith("v_mfma"):
        if matrix in "ab":
            return _mfma_input(lane, item, rows, unit.blocks)
        return _mfma_result(lane, item, rows, bits)
    if unit.blocks == 4:
        block, thread = lane % 16 // 4, lane % 4 + 4 * (lane // 16)
        wide = (2, 2, 2), (1, 16, 4), (2, 2, 2), (8, 2, 32)
        layout = wide if bits == 32 else ((8,), (1,), (columns,), (8,))
    else:
        block, thread = 0 * slots, lane
        layout = _NVIDIA[rows, columns, max(32 // bits, 1) if matrix in "ab" else 2]
    column, row = np.divmod(_offset(thread, *layout[:2]) + _offset(item, *layout[2:]), rows)
    return block, row, column


def scale_lanes(matrix):
    """The lane that supplies each row's or column's scales, when both selectors are {0, 0}."""
    return [4 * (row % 8) + row // 8 for row in range(16)] if matrix == "a" else list(range(0, 32, 4))


def _offset(number, sizes, strides):
    return np.dot(strides, np.unravel_index(number, sizes, order="F"))


def _mfma_input(lane, item, rows, blocks):
    return lane // rows % blocks, lane % rows, lane // (rows * blocks) * (item.max() + 1) + item


def _mfma_result(lane, item, rows, bits):
    block, row = {
        (32, 32): (item // 16, 8 * (item // 4) % 32 + 4 * (lane // 32) + item % 4),
        (16, 32): (item // 4, 4 * (lane // 16) + item % 4),
        (4, 32): (lane // 4, item),
        (16, 64): (0 * lane, 4 * item + lane // 16),
        (4, 64): (lane // 4 % 4, lane // 16),
    }[rows, bits]
    return block, row, lane % rows
