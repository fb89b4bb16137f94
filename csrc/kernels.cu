// The CUDA kernels. Each block takes one tile of one tensor, and a launch covers many tensors.
#include "adam.h"
#include "storage.h"

namespace diffadam {

template <class S, int Width>
struct alignas(sizeof(S) * Width) Pack {
  S item[Width];
};

template <class S, int Width, int Count, class T>
__device__ __forceinline__ void load(const void* data, long long at, T (&x)[Width][Count], int slot) {
  Pack<S, Width> pack = {};
  if (data) pack = *reinterpret_cast<const Pack<S, Width>*>(static_cast<const S*>(data) + at);
#pragma unroll
  for (int i = 0; i < Width; ++i) x[i][slot] = widen(pack.item[i]);
}

template <class S, int Width, int Count, class T>
__device__ __forceinline__ void store(void* data, long long at, T (&x)[Width][Count], int slot) {
  Pack<S, Width> pack;
#pragma unroll
  for (int i = 0; i < Width; ++i) narrow(x[i][slot], pack.item[i]);
  if (data) *reinterpret_cast<Pack<S, Width>*>(static_cast<S*>(data) + at) = pack;
}

// Maps elements [begin, end) of the tile at `origin`, and returns this thread's share of d(lr).
template <Pass P, class S, int Width, class T>
__device__ __forceinline__ T map_range(const Entry<P, T>& entry, const Coefficients<T>& k,
                                       long long origin, int begin, int end) {
  constexpr Slots slots = slots_of(P);
  T lr_share = 0;
#pragma unroll 1
  for (int offset = begin + threadIdx.x * Width; offset < end; offset += kThreads * Width) {
    const long long at = origin + offset;
    T x[Width][slots.count];
#pragma unroll
    for (int slot = 0; slot < slots.count; ++slot) {
      if (!has(slots.reads, slot)) continue;
      if (has(slots.moments, slot)) load<T>(entry.data[slot], at, x, slot);
      else load<S>(entry.data[slot], at, x, slot);
    }
#pragma unroll
    for (int i = 0; i < Width; ++i) lr_share += Element<P>::apply(k, x[i]);
#pragma unroll
    for (int slot = 0; slot < slots.count; ++slot) {
      if (!has(slots.writes, slot)) continue;
      if (has(slots.moments, slot)) store<T>(entry.data[slot], at, x, slot);
      else store<S>(entry.data[slot], at, x, slot);
    }
  }
  return lr_share;
}

// A fixed order and no atomics, so the learning rate's gradient is the same on every run.
template <class T>
__device__ __forceinline__ void store_block_sum(T share, double* result) {
  __shared__ T warp_sums[kThreads / 32];
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    share += __shfl_down_sync(0xffffffff, share, distance);
  }
  if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = share;
  __syncthreads();
  if (threadIdx.x != 0) return;
#pragma unroll
  for (int warp = 1; warp < kThreads / 32; ++warp) share += warp_sums[warp];
  *result = share;
}

template <Pass P, class S, class T>
__device__ __forceinline__ void map_tile(const Launch<P, T>& launch) {
  if (P == kUpdate && read(launch.settings.found_inf) != 0) return;

  const int block = blockIdx.x;
  int index = 0;
#pragma unroll 1
  for (int past = launch.count; past - index > 1;) {
    const int middle = (index + past) / 2;
    if (launch.first_block[middle] <= block) index = middle;
    else past = middle;
  }
  const Entry<P, T>& entry = launch.entries[index];
  const long long origin = static_cast<long long>(block - launch.first_block[index]) * kTile;
  const int size = entry.size - origin < kTile ? static_cast<int>(entry.size - origin) : kTile;

  Correction<T> correction = entry.correction;
  if (P == kUpdate && entry.device_correction) {
    correction = {T(entry.device_correction->first), T(entry.device_correction->second)};
  }
  const Coefficients<T> k = coefficients(launch.settings, correction);

  // kSecond has enough arrays in flight, and too few registers, to gain from packs.
  constexpr int kWidth = kPackBytes / sizeof(T);
  const int packed = P != kSecond && entry.aligned ? size / kWidth * kWidth : 0;
  T lr_share = 0;
  if (P != kSecond) lr_share += map_range<P, S, kWidth>(entry, k, origin, 0, packed);
  lr_share += map_range<P, S, 1>(entry, k, origin, packed, size);
  if (P >= kBackward && launch.lr_partials) store_block_sum(lr_share, launch.lr_partials + block);
}

#define DIFFADAM_JOIN(name, layout) diffadam_##name##_##layout
#define DIFFADAM_NAME(name, layout) DIFFADAM_JOIN(name, layout)
#define DIFFADAM_KERNEL(name) \
  extern "C" __global__ void __launch_bounds__(kThreads) DIFFADAM_NAME(name, DIFFADAM_LAYOUT)

#define DIFFADAM_MAP(name, P, S) \
  DIFFADAM_KERNEL(name)(const Launch<P, Arithmetic<S>::type> launch) { map_tile<P, S>(launch); }

#define DIFFADAM_PASS(name, P)              \
  DIFFADAM_MAP(name##_float32, P, float)    \
  DIFFADAM_MAP(name##_float64, P, double)   \
  DIFFADAM_MAP(name##_float16, P, Float16)  \
  DIFFADAM_MAP(name##_bfloat16, P, BFloat16)

DIFFADAM_PASS(update, kUpdate)
DIFFADAM_PASS(forward, kForward)
DIFFADAM_PASS(backward, kBackward)
DIFFADAM_PASS(second, kSecond)

DIFFADAM_KERNEL(count)(const CountLaunch launch) {
  const int index = threadIdx.x;
  if (index >= launch.count || read(launch.found_inf) != 0) return;
  const float step = *launch.steps[index] += 1;
  launch.corrections[index] = correction_at(launch.beta1, launch.beta2, step);
}

}  // namespace diffadam
