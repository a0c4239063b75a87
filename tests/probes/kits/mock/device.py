"""The mock GPU: it reads registers as the vendors document them, and multiplies tiles with the model."""

import socketserver
import struct

import numpy as np

from mxemu.formats import E2M1
from mxemu.kernels.engine import multiply
from mxemu.kernels.operands import Operands, Scales
from tests.probes.kits.mock import registers

MATRICES = ("a", "b", "c", "scale_a", "scale_b", "d")


class MockGpu(socketserver.UnixStreamServer):
    def __init__(self, path, units):
        super().__init__(path, _Launch)
        self.units = units
        self.reset()

    def reset(self):
        self.launches = []
        """The unpacked inputs of each launch."""
        self.tamper = lambda d: d
        """Changes d[tile, block, row, column]. If it returns None, the launch fails."""

    def execute(self, unit, count, memory):
        tiles = {matrix: _unpacked(unit, matrix, count, memory[matrix]) for matrix in "abc"}
        scales = None
        if unit.scaling:
            for matrix in "ab":
                held = np.frombuffer(memory[f"scale_{matrix}"], np.uint8, count * 128).reshape(
                    count, 1, 32, 4
                )
                used = held[:, :, registers.scale_lanes(matrix), : unit.shape.k // unit.scaling.block]
                tiles[f"scale_{matrix}"] = used
            scales = Scales(tiles["scale_a"], tiles["scale_b"].mT, unit.scaling.block)
        self.launches.append(tiles)
        operands = Operands(tiles["a"], tiles["b"].mT, scales)
        d = self.tamper(multiply(unit, operands, tiles["c"], path="general", threads=1))
        return b"" if d is None else d[:, *registers.elements(unit, "d")].tobytes()


class _Launch(socketserver.StreamRequestHandler):
    def handle(self):
        index, count, lanes = struct.unpack("<3Q", self.rfile.read(24))
        memory = {matrix: self.rfile.read(*struct.unpack("<Q", self.rfile.read(8))) for matrix in MATRICES}
        unit = self.server.units[index]
        assert lanes == registers.lane_count(unit)
        results = self.server.execute(unit, count, memory)
        assert len(results) <= len(memory["d"])
        self.wfile.write(results)


def _unpacked(unit, matrix, count, content):
    fmt = getattr(unit, f"{matrix}_format")
    words = np.frombuffer(content, fmt.word_dtype)
    if registers.slot_bits(unit, fmt) == 4:
        words = np.stack([words & 15, words >> 4], axis=1).ravel()
    elif fmt == E2M1:
        words = words >> 2
    tiles = np.zeros((count, unit.blocks, *registers.dimensions(unit, matrix)), fmt.word_dtype)
    tiles[:, *registers.elements(unit, matrix)] = words[: tiles.size].reshape(count, -1)
    assert not int(tiles.max()) >> fmt.bits
    return tiles
