// Since Volta a warp's lanes need not run together. Where the lane to read from is elsewhere, the old
// meaning cannot be had, so the kernel stops with an error and gives no wrong number.

//: torchkiln_shuffle
__device__ inline int torchkiln_lane() {
  return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % 32;
}
template <class T> __device__ inline T torchkiln_shuffle(T value, int from) {
  const unsigned here = __activemask(), thread = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
  const bool exists = thread - thread % 32 + from < blockDim.x * blockDim.y * blockDim.z;
  if (exists && !(here >> from & 1)) __trap();
  return __shfl_sync(here, value, from);
}

//: __shfl
#include "torchkiln_shuffle.h"
template <class T> __device__ inline T __shfl(T value, int from, int width = 32) {
  return torchkiln_shuffle(value, (torchkiln_lane() & -width) | (from & (width - 1)));
}

//: __shfl_down
#include "torchkiln_shuffle.h"
template <class T> __device__ inline T __shfl_down(T value, unsigned delta, int width = 32) {
  const int lane = torchkiln_lane(), step = delta & 31;
  return torchkiln_shuffle(value, lane % width + step < width ? lane + step : lane);
}

//: __shfl_up
#include "torchkiln_shuffle.h"
template <class T> __device__ inline T __shfl_up(T value, unsigned delta, int width = 32) {
  const int lane = torchkiln_lane(), step = delta & 31;
  return torchkiln_shuffle(value, lane % width >= step ? lane - step : lane);
}

//: __shfl_xor
#include "torchkiln_shuffle.h"
template <class T> __device__ inline T __shfl_xor(T value, int bits, int width = 32) {
  const int lane = torchkiln_lane(), from = lane ^ (bits & 31);
  return torchkiln_shuffle(value, from <= (lane | (width - 1)) ? from : lane);
}
