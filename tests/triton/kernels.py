"""Kernels as people write them. They are decorated on import, with no interpreter asked for."""

import numpy as np
import torch
import triton
import triton.language as tl

import mxemu


def matrices(fmt, m=64, n=64, k=192, seed=0):
    generator = torch.Generator().manual_seed(seed)
    a, b = torch.randn(m, k, generator=generator), torch.randn(k, n, generator=generator)
    return (a, b) if fmt in ("fp32", "tf32") else (mxemu.cast(a, fmt), mxemu.cast(b, fmt))


def same_bits(x, y):
    return x.dtype == y.dtype and np.array_equal(*(mxemu.to_bits(z).numpy() for z in (x, y)))


@triton.jit
def tile_of(pid, M, N, BM: tl.constexpr, BN: tl.constexpr, GROUP: tl.constexpr):
    in_group = GROUP * tl.cdiv(N, BN)
    first = pid // in_group * GROUP
    size = min(tl.cdiv(M, BM) - first, GROUP)
    return first + pid % in_group % size, pid % in_group // size


@triton.jit
def accumulate(a, b, acc, STYLE: tl.constexpr, PRECISION: tl.constexpr, IMPRECISE: tl.constexpr):
    if STYLE == "chained":
        acc = tl.dot(a, b, acc, input_precision=PRECISION, max_num_imprecise_acc=IMPRECISE)
    elif STYLE == "added":
        acc += tl.dot(a, b, input_precision=PRECISION)
    else:
        acc = tl.dot(a, b) * 0.3 + acc
    return acc


@triton.jit
def matmul_kernel(
    A, B, C, M, N, K,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    STYLE: tl.constexpr = "chained", PRECISION: tl.constexpr = None, IMPRECISE: tl.constexpr = None,
):  # fmt: skip
    """Masked and grouped. A second axis of programs splits k, and adds atomically."""
    pid_m, pid_n = tile_of(tl.program_id(0), M, N, BM, BN, 2)
    rows, columns = pid_m * BM + tl.arange(0, BM), pid_n * BN + tl.arange(0, BN)
    acc = tl.zeros((BM, BN), tl.float32)
    for start in range(tl.program_id(1) * BK, K, tl.num_programs(1) * BK):
        ks = start.to(tl.int64) + tl.arange(0, BK)
        a = tl.load(A + rows[:, None] * K + ks[None, :], (rows[:, None] < M) & (ks[None, :] < K), 0.0)
        b = tl.load(B + ks[:, None] * N + columns[None, :], (ks[:, None] < K) & (columns[None, :] < N), 0.0)
        acc = accumulate(a, b, acc, STYLE, PRECISION, IMPRECISE)
    inside = (rows[:, None] < M) & (columns[None, :] < N)
    places = C + rows[:, None] * N + columns[None, :]
    if C.dtype.element_ty == tl.float32 and tl.num_programs(1) > 1:
        tl.atomic_add(places, acc, inside)
    else:
        tl.store(places, acc.to(C.dtype.element_ty), inside)


def matmul(a, b, *, out=torch.float32, splits=1, BM=64, BN=64, BK=64, **options):
    (m, k), n = a.shape, b.shape[1]
    c = torch.zeros(m, n, dtype=out)
    grid = triton.cdiv(m, BM) * triton.cdiv(n, BN), splits
    matmul_kernel[grid](a, b, c, m, n, k, BM, BN, BK, **options)
    return c


@triton.jit
def scaled_kernel(A, SA, B, SB, C, K, FORMAT: tl.constexpr, BLOCK: tl.constexpr):
    """128 x 128 outputs. b and its scales are given transposed."""
    PACK: tl.constexpr = 2 if FORMAT == "e2m1" else 1
    lines, ks, blocks = tl.arange(0, 128), tl.arange(0, 128 // PACK), tl.arange(0, 128 // BLOCK)
    acc = tl.zeros((128, 128), tl.float32)
    for start in tl.range(0, K, 128, num_stages=2):
        values = lines[:, None] * (K // PACK) + start // PACK + ks[None, :]
        scales = lines[:, None] * (K // BLOCK) + start // BLOCK + blocks[None, :]
        a, b = tl.load(A + values), tl.load(B + values)
        acc = tl.dot_scaled(a, tl.load(SA + scales), FORMAT, b.T, tl.load(SB + scales), FORMAT, acc)
    tl.store(C + lines[:, None] * 128 + lines[None, :], acc)


@triton.jit
def attention_kernel(Q, K, V, Out, scale, LENGTH, D: tl.constexpr, BLOCK: tl.constexpr):
    rows, dims = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, D)
    q = tl.load(Q + rows[:, None] * D + dims[None, :])
    top, total = tl.full([BLOCK], -float("inf"), tl.float32), tl.zeros([BLOCK], tl.float32)
    acc = tl.zeros([BLOCK, D], tl.float32)
    for start in range(0, LENGTH, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        scores = tl.dot(q, tl.trans(tl.load(K + keys[:, None] * D + dims[None, :]))) * (scale * 1.44269504)
        scores = tl.where(rows[:, None] >= keys[None, :], scores, -1e6)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.math.exp2(scores - new_top[:, None]), tl.math.exp2(top - new_top)
        v = tl.load(V + keys[:, None] * D + dims[None, :])
        acc = tl.dot(weights.to(v.dtype), v, acc * shrink[:, None])
        top, total = new_top, total * shrink + weights.sum(1)
    tl.store(Out + rows[:, None] * D + dims[None, :], (acc / total[:, None]).to(Out.dtype.element_ty))
