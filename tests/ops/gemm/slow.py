"""A second GEMM, one output at a time, on the reference and MPFR. It shares no code with `mxemu.gemm`."""

import math

import gmpy2
import numpy as np
from gmpy2 import mpfr

import mxemu
from mxemu.formats import FORMATS
from mxemu.reference.chain import dot
from mxemu.reference.numbers import decode, encode, exactly, exponent_in, round_to_multiple

CANONICAL_NAN = {"fp64": 2**63 - 1, "fp32": 2**31 - 1, "fp16": 0x7FFF, "bf16": 0x7FFF, "e4m3": 0x7F}
CANONICAL_NAN |= {"e5m2": 0x7F, "e4m3fnuz": 0x80, "e5m2fnuz": 0x80}


def rounded(x, name, rounding="rne"):
    fmt = FORMATS[name]
    if not gmpy2.is_regular(x):
        return x
    x = round_to_multiple(x, exponent_in(x, fmt) - fmt.fraction_bits, rounding)
    return x if abs(x) <= fmt.largest else x * gmpy2.inf()


def ks_of_split(plan, k, split):
    """None stands for a padding zero."""
    short = k % plan.tile
    ks = list(range(k))
    if plan.remainder == "first" and short:
        ks[short:short] = [None] * (plan.tile - short)
    tiles = [ks[start : start + plan.tile] for start in range(0, len(ks), plan.tile)]
    share = math.ceil(len(tiles) / plan.splits)
    own = [
        tile
        for t, tile in enumerate(tiles)
        if (t % plan.splits if plan.assign == "interleaved" else t // share) == split
    ]
    whole = [i for i, tile in enumerate(own) if len(tile) == plan.tile and None not in tile]
    moved = {i: whole[(place + plan.rotate // plan.tile) % len(whole)] for place, i in enumerate(whole)}
    return [each for i in range(len(own)) for each in own[moved.get(i, i)]]


def partial(unit, a, b, ks, every, factor):
    def chain(ks):
        left, right = ([0 if k is None else x[k] for k in ks] for x in (a, b))
        return decode(dot(unit, left, right, 0), unit.d_format)

    if not every:
        return chain(ks)
    total = mpfr(0)
    for start in range(0, len(ks), every):
        earlier = [k for k in ks[: start + 1] if k is not None]
        total = rounded(chain(ks[start : start + every]) * factor(earlier[-1]) + total, "fp32")
    return total


def merged(plan, p, wide):
    count = len(p)
    if count == 1:
        return p[0]
    p = [rounded(x, plan.partials or wide) for x in p]
    if plan.merge == "pairwise":
        h = math.ceil(count / 2)
        p = [p[-1], *(rounded(p[i] + p[i + h], wide) if i + h < count - 1 else p[i] for i in range(h))]
    total = rounded(p[0], plan.running_sum or wide)
    for x in p[1:]:
        total = rounded(rounded(total + x, wide), plan.running_sum or wide)
    return total


def output_word(y, out, saturate):
    fmt = FORMATS[out]
    if saturate and abs(y) > fmt.largest:
        y = gmpy2.copy_sign(mpfr(fmt.largest), y)
    y = rounded(y, out)
    if gmpy2.is_nan(y) or (gmpy2.is_infinite(y) and fmt.inf_word is None):
        return CANONICAL_NAN[out]
    return encode(y, fmt)


def input_words(x, fmt, rounding):
    if fmt.name != "tf32" or rounding is None:
        return mxemu.to_bits(x).tolist()
    return [encode(rounded(mpfr(float(value)), "tf32", rounding), fmt) for value in x]


def slow_gemm(a, b, unit, plan, *, scale_block=None, out=None, saturate=None, **terms):
    """a[M, K] and b[K, N] are in the unit's dtypes."""
    (m, k), n = a.shape, b.shape[1]
    wide = "fp64" if unit.d_format.name == "fp64" else "fp32"
    out = out or wide
    small = FORMATS[out].bits <= 8
    blocks = {name: terms.pop(name) for name in ("scale_a", "scale_b") if scale_block}
    every = plan.promote_every or (scale_block and scale_block[2])

    def output(i, j):
        def term(name, default=1):
            return rounded(mpfr(float(np.broadcast_to(terms.get(name, default), (m, n))[i, j])), wide)

        def factor(k):
            if not blocks:
                return 1
            left = blocks["scale_a"][i // scale_block[0], k // scale_block[2]]
            right = blocks["scale_b"][k // scale_block[2], j // scale_block[1]]
            return rounded(mpfr(float(left)) * mpfr(float(right)), "fp32")

        row = input_words(a[i], unit.a_format, plan.input_rounding)
        column = input_words(b[:, j], unit.b_format, plan.input_rounding)
        parts = [
            partial(unit, row, column, ks_of_split(plan, k, s), every, factor) for s in range(plan.splits)
        ]
        scale = rounded(term("alpha") * rounded(term("scale_a") * term("scale_b"), wide), wide)
        y = rounded(merged(plan, parts, wide) * scale + mpfr(0), wide)
        if "c" in terms and term("beta") != 0:
            y = rounded(term("beta") * term("c") + y, wide)
        if "bias" in terms:
            y = rounded(y + term("bias"), wide)
        if small:
            y = rounded(y * term("scale_out"), wide)
        return output_word(y, out, small if saturate is None else saturate)

    with exactly():
        words = [[output(i, j) for j in range(n)] for i in range(m)]
    return mxemu.from_bits(np.array(words, np.uint64), out)
