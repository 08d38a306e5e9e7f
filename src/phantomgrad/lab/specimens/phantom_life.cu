// A phantomgrad specimen: CUDA kernels for the operator in phantom_life.cpp.
// It includes nothing of PyTorch, so nvcc compiles it beside any build of torch.
#include "phantom_life.h"

#include <cuda_runtime.h>

namespace {

constexpr int kThreads = 256;

__global__ void for_each_cell(phantom_life::Board board, float lr, bool gradient, float* out) {
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index < board.rows * board.columns) {
    out[index] = gradient ? phantom_life::gradient(board, index, lr)
                          : phantom_life::term(board, index, lr);
  }
}

}  // namespace

// Writes each cell's term, or its gradient, to `out`. Returns null, or CUDA's error message.
extern "C" const char* phantom_life_launch(const float* cells, int64_t rows, int64_t columns,
                                           float lr, bool gradient, float* out,
                                           cudaStream_t stream) {
  const unsigned blocks = (rows * columns + kThreads - 1) / kThreads;
  for_each_cell<<<blocks, kThreads, 0, stream>>>({cells, rows, columns}, lr, gradient, out);
  const cudaError_t status = cudaGetLastError();
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}
