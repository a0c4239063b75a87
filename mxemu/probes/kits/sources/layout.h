// Where each element of a tile lies: in which lane, and where among that lane's registers.
//
// A matrix is an array of equal slots, lane after lane. Within a register, slot 0 is the lowest bits.
#pragma once

#include "device.h"
#include "suite.h"

enum Layout { MMA, MMA_QUAD_PAIRS, WGMMA, WMMA, MFMA };

struct Operand {
  const char *format;
  int slot_bits;
  int shift;  // e2m1 lies in the middle of an 8-bit slot
  Codes codes;
};

struct Instruction {
  const char *name, *mnemonic;
  Layout layout;
  int lanes, blocks, m, n, k, scale_block;
  Operand operands[MATRIX_COUNT];

  int scales() const { return scale_block ? k / scale_block : 0; }

  // B and its scales are indexed by column first, so that both operands are indexed alike.
  int height(Matrix which) const { return which == B || which == SCALE_B ? n : m; }
  int width(Matrix which) const { return which <= B ? k : which == C || which == D ? n : scales(); }

  int slots(Matrix which) const {
    if (which == SCALE_A || which == SCALE_B) return scale_block ? 4 * lanes : 0;
    return blocks * height(which) * width(which);
  }
};

struct Place {
  int lane, item;
};

// mma.sync with N = 8, and wgmma's registers: four such warps, one above the other.
inline Place mma_place(const Instruction &in, Matrix which, int i, int j) {
  int quad = 32 * (i / 16) + 4 * (i % 8), lower = i / 8 % 2;
  if (which == C || which == D) return {quad + j / 2, 2 * lower + j % 2};
  if (which == SCALE_A || which == SCALE_B) return {quad + lower, j};
  int packed = greater_of(32 / in.operands[which].slot_bits, 1);
  int halves = in.height(which) > 8 ? 2 : 1;
  return {quad + j / packed % 4, (lower + halves * (j / (4 * packed))) * packed + j % packed};
}

// fp16 m8n8k4: four independent products, each on two quads that lie 16 lanes apart.
inline Place quad_pair_place(const Instruction &in, Matrix which, int block, int i, int j) {
  int quad = 4 * block + 16 * (i / 4);
  if (in.operands[which].slot_bits == 16) return {quad + i % 4, j};
  return {quad + (j & 2) + (i & 1), (j & 4) + (i & 2) + (j & 1)};
}

inline Place mfma_place(const Instruction &in, Matrix which, int block, int i, int j) {
  if (which == A || which == B) {
    int held = in.slots(which) / 64;
    return {i + in.height(which) * (block + in.blocks * (j / held)), j % held};
  }
  int run = in.operands[D].slot_bits == 64 ? 1 : 4;  // consecutive rows in one lane
  int blocks_across = (64 * run + in.m * in.n - 1) / (in.m * in.n);
  int runs_across = 64 / (blocks_across * in.n);
  int runs_down = in.m / (run * runs_across);
  return {j + in.n * (block % blocks_across + blocks_across * (i / run % runs_across)),
          i % run + run * (i / (run * runs_across) + runs_down * (block / blocks_across))};
}

// The slot of element (i, j) within its tile.
inline int slot_of(const Instruction &in, Matrix which, int block, int i, int j) {
  // wmma loads its own registers from plain matrices.
  if (in.layout == WMMA) return i * in.width(which) + j;
  if (in.layout == WGMMA && which == B) {
    // Shared memory, without a swizzle: two blocks of 8 columns by 16 bytes of k.
    int run = 128 / in.operands[B].slot_bits;
    return (j / run * 8 + i) * run + j % run;
  }
  Place place = in.layout == MFMA             ? mfma_place(in, which, block, i, j)
                : in.layout == MMA_QUAD_PAIRS ? quad_pair_place(in, which, block, i, j)
                                              : mma_place(in, which, i, j);
  return place.lane * (in.slots(which) / in.lanes) + place.item;
}
