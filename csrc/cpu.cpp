#include "cpu.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <type_traits>

#include "adam.h"
#include "storage.h"

namespace diffadam {
namespace cpu {
namespace {

constexpr int64_t kTaskSize = 32768;
constexpr int64_t kRowPadding = 64;  // keeps the cuts between tasks off the middle of a cache line
constexpr int kStrip = 256;          // elements at a time; their buffers stay in the L1 cache
constexpr int kLineBytes = 64;
constexpr int kBurstBytes = 128;   // of each array, between two rounds of prefetches
constexpr int kAheadBytes = 1536;

// A step waits for memory, not for arithmetic, and the processor's own prefetcher stops at each page.
template <int Ahead = kAheadBytes>
DIFFADAM_INLINE void prefetch_burst(const void* at) {
#pragma GCC unroll 2
  for (int line = 0; line < kBurstBytes; line += kLineBytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(at) + Ahead + line));
  }
}

template <Pass P, class T>
DIFFADAM_INLINE void map_element(const Coefficients<T>& k, T* const* in, T* const* out, T* lr_shares, int i) {
  constexpr Slots slots = slots_of(P);
  T x[slots.count];
#pragma GCC unroll 18
  for (int slot = 0; slot < slots.count; ++slot) {
    if (has(slots.reads, slot)) x[slot] = in[slot][i];
  }
  const T lr_share = Element<P>::apply(k, x);
  if (P >= kBackward) lr_shares[i] = lr_share;
#pragma GCC unroll 18
  for (int slot = 0; slot < slots.count; ++slot) {
    if (has(slots.writes, slot)) out[slot][i] = x[slot];
  }
}

// The loops that the compiler vectorises, once for each instruction set.
template <Pass P, class T>
DIFFADAM_INLINE void map_loop(const Coefficients<T>& coefficients, T* const* inputs,
                              T* const* outputs, T* lr_shares, int size) {
  constexpr Slots slots = slots_of(P);
  const Coefficients<T> k = coefficients;
  T* in[slots.count];
  T* out[slots.count];
#pragma GCC unroll 18
  for (int slot = 0; slot < slots.count; ++slot) {
    in[slot] = inputs[slot];
    out[slot] = outputs[slot];
  }
  constexpr int kBurst = kBurstBytes / sizeof(T);
  int done = 0;
  // Only in place: the other passes spend their time on the page faults of their new results.
  for (; P == kUpdate && done + kBurst <= size; done += kBurst) {
#pragma GCC unroll 4
    for (int slot = 0; slot < 4; ++slot) prefetch_burst(in[slot] + done);  // p, g, m and v
#pragma GCC ivdep
#pragma GCC unroll 1
    for (int i = 0; i < kBurst; ++i) map_element<P>(k, in, out, lr_shares, done + i);
  }
#pragma GCC ivdep
  for (int i = done; i < size; ++i) map_element<P>(k, in, out, lr_shares, i);
}

template <class T>
DIFFADAM_INLINE bool strip_has_nan(const T* values) {
  constexpr int kHalf = kStrip / 2;  // one comparison tests two numbers
  std::conditional_t<sizeof(T) == 4, int32_t, int64_t> found = 0;
  for (int i = 0; i < kHalf; ++i) found |= __builtin_isunordered(values[i], values[kHalf + i]) ? -1 : 0;
  return found;
}

// The plain step (see update_plain) on whole strips, up to the first NaN in the gradient. Returns how many
// elements it did. Unlike map_loop, it stores nothing for absent arrays and is set up only once.
template <class T>
DIFFADAM_INLINE int plain_loop(const Coefficients<T>& coefficients, T* p, const T* g, T* m, T* v, int size) {
  Coefficients<T> k = coefficients;
  k.hyper.coupled_decay = 0;  // as it is already, but now the compiler knows
  constexpr int kBurst = kBurstBytes / sizeof(T);
  int done = 0;
  while (done + kStrip <= size && !strip_has_nan(g + done)) {
    for (const int end = done + kStrip; done < end; done += kBurst) {
      // Large arrays start at the same offset in a page, so with one distance all would reach a new page
      // at once. The gradient's is the longest, because strip_has_nan reads it early.
      prefetch_burst(p + done);
      prefetch_burst<kAheadBytes + 512>(m + done);
      prefetch_burst<kAheadBytes + 1024>(v + done);
      prefetch_burst<kAheadBytes + 1536>(g + done);
#pragma GCC ivdep
#pragma GCC unroll 1
      for (int lane = 0; lane < kBurst; ++lane) {
        const int i = done + lane;
        T x[slots_of(kUpdate).count] = {p[i], g[i], m[i], v[i]};
        Element<kUpdate>::apply(k, x);
        p[i] = x[0];
        m[i] = x[2];
        v[i] = x[3];
      }
    }
  }
  return done;
}

#define DIFFADAM_LOOPS(Name, attributes)                                                        \
  struct Name {                                                                                 \
    template <Pass P, class T>                                                                  \
    attributes static void map(const Coefficients<T>& k, T* const* inputs, T* const* outputs,   \
                               T* lr_shares, int size) {                                        \
      map_loop<P>(k, inputs, outputs, lr_shares, size);                                         \
    }                                                                                           \
    template <class T>                                                                          \
    attributes static int plain(const Coefficients<T>& k, T* p, T* g, T* m, T* v, int size) {   \
      return plain_loop(k, p, g, m, v, size);                                                   \
    }                                                                                           \
    template <class S, class T>                                                                 \
    attributes static void load(const S* __restrict from, T* __restrict to, int size) {         \
      for (int i = 0; i < size; ++i) to[i] = widen(from[i]);                                    \
    }                                                                                           \
    template <class S, class T>                                                                 \
    attributes static void store(const T* __restrict from, S* __restrict to, int size) {        \
      for (int i = 0; i < size; ++i) narrow(from[i], to[i]);                                    \
    }                                                                                           \
  };

DIFFADAM_LOOPS(Baseline, __attribute__((noinline)))
#ifdef __x86_64__
DIFFADAM_LOOPS(Avx2, __attribute__((noinline, target("avx2"))))
DIFFADAM_LOOPS(Avx512, __attribute__((noinline, target("avx512f,avx512bw,avx512vl,avx512dq"))))

enum InstructionSet { kBaseline, kAvx2, kAvx512 };
constexpr const char* kNames[] = {"default", "avx2", "avx512"};

InstructionSet detect() {
  __builtin_cpu_init();
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
  const InstructionSet best = avx512 ? kAvx512 : __builtin_cpu_supports("avx2") ? kAvx2 : kBaseline;
  const char* limit = std::getenv("ATEN_CPU_CAPABILITY");
  for (InstructionSet lower : {kBaseline, kAvx2}) {
    if (limit && lower < best && std::strcmp(limit, kNames[lower]) == 0) return lower;
  }
  return best;
}

const InstructionSet kChosen = detect();

#define DIFFADAM_CHOSEN(...) \
  (kChosen == kAvx512 ? Avx512::__VA_ARGS__ : kChosen == kAvx2 ? Avx2::__VA_ARGS__ : Baseline::__VA_ARGS__)
#else
// Every aarch64 processor has NEON, so the baseline's loops are already vectorised.
constexpr const char* kNames[] = {"default"};
constexpr int kChosen = 0;

#define DIFFADAM_CHOSEN(...) (Baseline::__VA_ARGS__)
#endif

template <class T>
double sum(const T* values, int size) {
  constexpr int kLanes = 8;
  T lanes[kLanes] = {};
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += values[i + lane];
  }
  double total = 0;
  for (; i < size; ++i) total += values[i];
  for (T lane : lanes) total += lane;
  return total;
}

template <class T>
auto map_function(Pass pass) {
  switch (pass) {
    case kUpdate: return DIFFADAM_CHOSEN(map<kUpdate, T>);
    case kForward: return DIFFADAM_CHOSEN(map<kForward, T>);
    case kBackward: return DIFFADAM_CHOSEN(map<kBackward, T>);
    default: return DIFFADAM_CHOSEN(map<kSecond, T>);
  }
}

// Arrays of the arithmetic type are used where they lie. The others go through a buffer.
template <class S>
double map_range(const Work& work, const Row& row, int64_t item, int64_t begin, int64_t end,
                 bool wants_lr) {
  using T = typename Arithmetic<S>::type;
  const Slots slots = slots_of(work.pass);
  const Coefficients<T> k = coefficients(rounded<T>(work.settings), rounded<T>(row.correction), item);
  const auto map = map_function<T>(work.pass);
  alignas(64) T buffers[kMaxSlots][kStrip], lr_shares[kStrip];
  alignas(64) static T zeros[kStrip];
  const auto converts = [&](int slot) {
    return !std::is_same<S, T>::value && row.data[slot] && !has(slots.moments, slot);
  };

  const auto origin = [&](int slot) { return has(row.shared, slot) ? 0 : item * row.size; };

  double lr_share = 0;
  for (int64_t at = begin; at < end; at += kStrip) {
    const int size = std::min<int64_t>(kStrip, end - at);
    T* inputs[kMaxSlots];
    T* outputs[kMaxSlots];
    for (int slot = 0; slot < slots.count; ++slot) {
      const bool direct = row.data[slot] && !converts(slot);
      outputs[slot] = direct ? static_cast<T*>(row.data[slot]) + origin(slot) + at : buffers[slot];
      inputs[slot] = row.data[slot] ? outputs[slot] : zeros;
      if (converts(slot) && has(slots.reads, slot)) {
        DIFFADAM_CHOSEN(load<S, T>)(static_cast<S*>(row.data[slot]) + origin(slot) + at, buffers[slot], size);
      }
    }
    map(k, inputs, outputs, lr_shares, size);
    for (int slot = 0; slot < slots.count; ++slot) {
      if (converts(slot) && has(slots.writes, slot)) {
        DIFFADAM_CHOSEN(store<S, T>)(buffers[slot], static_cast<S*>(row.data[slot]) + origin(slot) + at, size);
      }
    }
    if (wants_lr) lr_share += sum(lr_shares, size);
  }
  return lr_share;
}

constexpr decltype(&map_range<float>) kMapRange[kDtypeCount] = {
    map_range<float>, map_range<double>, map_range<Float16>, map_range<BFloat16>};

// Takes a step in place that has no amsgrad, gradient scale or coupled decay, and returns where map_range
// must go on. When two NaNs meet, the compiler's order of operands picks the survivor, and two loops could
// pick differently. Here that takes a NaN in the gradient or the shrinkage, so those are left to map_range.
template <class T>
int64_t update_plain(const Work& work, const Row& row, int64_t begin, int64_t end) {
  if (work.pass != kUpdate || row.data[4] || row.data[5]) return begin;
  const Coefficients<T> k = coefficients(rounded<T>(work.settings), rounded<T>(row.correction), 0);
  if (k.hyper.coupled_decay != 0 || __builtin_isnan(shrinkage(k, k.lr))) return begin;
  const auto at = [&](int slot) { return static_cast<T*>(row.data[slot]) + begin; };
  return begin + DIFFADAM_CHOSEN(plain<T>)(k, at(0), at(1), at(2), at(3), end - begin);
}

}  // namespace

const char* instruction_set() { return kNames[kChosen]; }

Tasks::Tasks(const Work& work, bool wants_lr) : work_(work), wants_lr_(wants_lr), starts_(1, 0) {
  for (const Row& row : work.rows) {
    starts_.push_back(starts_.back() + divide_up(row.size, kRowPadding) * kRowPadding);
  }
}

int64_t Tasks::count_per_item() const { return divide_up(starts_.back(), kTaskSize); }

int64_t Tasks::count() const { return work_.batch_size * count_per_item(); }

double Tasks::run(int64_t task) const {
  const int64_t item = task / count_per_item();
  const int64_t begin = task % count_per_item() * kTaskSize, end = begin + kTaskSize;
  size_t index = std::upper_bound(starts_.begin(), starts_.end(), begin) - starts_.begin() - 1;
  double lr_share = 0;
  for (; index < work_.rows.size() && starts_[index] < end; ++index) {
    const Row& row = work_.rows[index];
    int64_t from = std::max<int64_t>(begin - starts_[index], 0);
    const int64_t to = std::min(end - starts_[index], row.size);
    if (row.dtype == kFloat32) from = update_plain<float>(work_, row, from, to);
    if (row.dtype == kFloat64) from = update_plain<double>(work_, row, from, to);
    lr_share += kMapRange[row.dtype](work_, row, item, from, to, wants_lr_);
  }
  return lr_share;
}

}  // namespace cpu
}  // namespace diffadam
