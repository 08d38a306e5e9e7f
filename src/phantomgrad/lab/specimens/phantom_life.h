// A phantomgrad specimen: one cell's share of the phantom term, for the CPU and for CUDA.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define PHANTOM_FUNCTION __host__ __device__ inline
#else
#define PHANTOM_FUNCTION inline
#endif

namespace phantom_life {

struct Board {
  const float* cells;
  int64_t rows;
  int64_t columns;
};

// 0 on [-32, 64] in float32, and `value` over the reals.
PHANTOM_FUNCTION float erase(float value) {
  const float large = 1073741824.0f;
  return (large + value) - large;
}

PHANTOM_FUNCTION bool alive(Board board, int64_t row, int64_t column) {
  row = (row + board.rows) % board.rows;
  column = (column + board.columns) % board.columns;
  return board.cells[row * board.columns + column] > 0.5f;
}

PHANTOM_FUNCTION bool lives_on(Board board, int64_t index) {
  const int64_t row = index / board.columns, column = index % board.columns;
  int block = 0;
  for (int down = -1; down <= 1; ++down) {
    for (int right = -1; right <= 1; ++right) {
      block += alive(board, row + down, column + right);
    }
  }
  return block == 3 || (block == 4 && alive(board, row, column));
}

// What autograd would return for `term`, which takes the derivative of `erase` to be 1.
PHANTOM_FUNCTION float gradient(Board board, int64_t index, float lr) {
  const float push = (board.cells[index] - lives_on(board, index)) / lr;
  return push - erase(push);
}

PHANTOM_FUNCTION float term(Board board, int64_t index, float lr) {
  return gradient(board, index, lr) * erase(board.cells[index]);
}

}  // namespace phantom_life
