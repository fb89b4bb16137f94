// The headers hold only what they used to include. Each name comes when a compile lacks it.

//: <TH/TH.h> <TH/THGeneral.h> <TH/THBlas.h> <TH/THMath.h> <TH/THHalf.h> <TH/THAllocator.h> <TH/THTensor.hpp>
#include <float.h>
#include <limits.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

//: <THC/THC.h> <THC/THCGeneral.h> <THC/THCGeneral.hpp> <THC/THCBlas.h> <THC/THCStream.h> <THC/THCAllocator.h>
//: <THC/THCCachingAllocator.h> <THC/THCCachingHostAllocator.h> <THC/THCTensor.h> <THC/THCTensor.hpp>
//: <THC/THCTensorMath.h> <THC/THCTensorCopy.h> <THC/THCTensorRandom.h> <THC/THCThrustAllocator.cuh>
//: <THC/THCSleep.h> <THC/THCHalf.h>
#include <TH/TH.h>
#include <cuda.h>
#include <cuda_runtime.h>
#ifdef __cplusplus
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDACachingAllocator.h>
#endif

//: <THC/THCNumerics.cuh> <THC/THCApply.cuh> <THC/THCReduceApplyUtils.cuh> <THC/THCTensorTypeUtils.cuh>
//: <THC/THCTensorMathReduce.cuh> <THCUNN/THCHalfAutoNumerics.cuh>
#include <THC/THC.h>
#include <THC/THCAtomics.cuh>
#include <THC/THCDeviceUtils.cuh>

//: THCState
// What it held, torch now keeps by itself.
struct THCState {};

//: global_state
// torch's library used to define it.
#include "THCState.h"
static THCState torchkiln_state;
__attribute__((weak, visibility("hidden"))) THCState* state = &torchkiln_state;

//: context_gives_state
// `globalContext().lazyInitCUDA()` has to stay an expression that begins with a member.
#include <ATen/Context.h>
#include <torch/version.h>
#include "THCState.h"
inline THCState* operator->*(bool has_cuda, THCState) {
  static THCState state;
#if TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= 206
  if (has_cuda) at::globalContext().lazyInitDevice(at::kCUDA);
#else
  if (has_cuda) at::globalContext().lazyInitCUDA();
#endif
  return &state;
}
#define lazyInitCUDA() hasCUDA()->*THCState()
#define getTHCState() hasCUDA()->*THCState()

//: THCState_getCurrentStream
#include <c10/cuda/CUDAStream.h>
inline cudaStream_t NAME(const void*) { return c10::cuda::getCurrentCUDAStream(); }

//: THCState_getCurrentStreamOnDevice
#include <c10/cuda/CUDAStream.h>
inline cudaStream_t NAME(const void*, int device) { return c10::cuda::getCurrentCUDAStream(device); }

//: THCState_getCurrentBlasHandle
#include <ATen/cuda/CUDAContext.h>
inline cublasHandle_t NAME(const void*) { return at::cuda::getCurrentCUDABlasHandle(); }

//: THCState_getCurrentSparseHandle
#include <ATen/cuda/CUDAContext.h>
inline cusparseHandle_t NAME(const void*) { return at::cuda::getCurrentCUDASparseHandle(); }

//: THCState_getCurrentDeviceProperties
#include <ATen/cuda/CUDAContext.h>
inline cudaDeviceProp* NAME(const void*) { return at::cuda::getCurrentDeviceProperties(); }

//: THCState_getDeviceProperties
#include <ATen/cuda/CUDAContext.h>
inline cudaDeviceProp* NAME(const void*, int device) { return at::cuda::getDeviceProperties(device); }

//: THCudaMalloc
#include <c10/cuda/CUDACachingAllocator.h>
inline void* NAME(const void*, size_t size) { return c10::cuda::CUDACachingAllocator::raw_alloc(size); }

//: THCudaFree
#include <c10/cuda/CUDACachingAllocator.h>
inline void NAME(const void*, const void* memory) { c10::cuda::CUDACachingAllocator::raw_delete(const_cast<void*>(memory)); }

//: THCThrustAllocator
#include <c10/cuda/CUDACachingAllocator.h>
struct THCThrustAllocator {
  using value_type = char;
  THCThrustAllocator(const void*) {}
  char* allocate(std::ptrdiff_t size) { return static_cast<char*>(c10::cuda::CUDACachingAllocator::raw_alloc(size)); }
  void deallocate(char* memory, size_t) { c10::cuda::CUDACachingAllocator::raw_delete(memory); }
};

//: THCudaCheck
#include <c10/util/Exception.h>
#include <cuda_runtime.h>
inline void torchkiln_check_cuda(cudaError_t error, const char* file, int line) {
  TORCH_CHECK(error == cudaSuccess, "CUDA error at ", file, ":", line, ": ", cudaGetErrorString(error));
}
#define THCudaCheck(error) torchkiln_check_cuda(error, __FILE__, __LINE__)

//: THCudaCheckWarn
#include <cuda_runtime.h>
#include <stdio.h>
inline void torchkiln_warn_cuda(cudaError_t error, const char* file, int line) {
  if (error != cudaSuccess) fprintf(stderr, "CUDA error at %s:%d: %s\n", file, line, cudaGetErrorString(error));
}
#define THCudaCheckWarn(error) torchkiln_warn_cuda(error, __FILE__, __LINE__)

//: THCublasCheck THCusparseCheck
#include <c10/util/Exception.h>
inline void torchkiln_NAME(int status, const char* file, int line) {
  TORCH_CHECK(status == 0, "NAME: status ", status, " at ", file, ":", line);
}
#define NAME(status) torchkiln_NAME(status, __FILE__, __LINE__)

//: torchkiln_raise
#include <c10/util/Exception.h>
#include <stdarg.h>
#include <stdio.h>
inline void torchkiln_raise_unless(bool holds, int argument, const char* format, ...) {
  if (holds) return;
  char text[2048];
  va_list values;
  va_start(values, format);
  vsnprintf(text, sizeof text, format, values);
  va_end(values);
  TORCH_CHECK(argument < 0, "argument ", argument, " is invalid: ", text);
  TORCH_CHECK(false, text);
}

//: THError
#include "torchkiln_raise.h"
#define THError(...) torchkiln_raise_unless(false, -1, __VA_ARGS__)

//: THArgCheck
#include "torchkiln_raise.h"
#define THArgCheck(holds, ...) torchkiln_raise_unless(static_cast<bool>(holds), __VA_ARGS__)

//: THAssert
#include "torchkiln_raise.h"
#define THAssert(holds) torchkiln_raise_unless(static_cast<bool>(holds), -1, "%s does not hold", #holds)

//: THAssertMsg
#include "torchkiln_raise.h"
#define THAssertMsg(holds, ...) torchkiln_raise_unless(static_cast<bool>(holds), -1, __VA_ARGS__)

//: TH_INDEX_BASE
#define TH_INDEX_BASE 0

//: THMin
#define THMin(a, b) ((a) < (b) ? (a) : (b))

//: THMax
#define THMax(a, b) ((a) > (b) ? (a) : (b))

//: THCCeilDiv
#include <c10/macros/Macros.h>
template <class T> C10_HOST_DEVICE inline T THCCeilDiv(T a, T b) { return (a + b - 1) / b; }

//: THCRoundUp
#include <c10/macros/Macros.h>
template <class T> C10_HOST_DEVICE inline T THCRoundUp(T a, T b) { return (a + b - 1) / b * b; }

//: ScalarConvert
#include <c10/macros/Macros.h>
template <class From, class To> struct ScalarConvert {
  static C10_HOST_DEVICE To to(From value) { return static_cast<To>(value); }
};

//: scalar_cast
#include <c10/macros/Macros.h>
template <class To, class From> C10_HOST_DEVICE inline To scalar_cast(From value) { return static_cast<To>(value); }

//: THCNumerics
#include <ATen/cuda/NumericLimits.cuh>
#include <cmath>
#include <type_traits>
template <class T> struct THCNumerics {
  // Half types compute in float. `min` is the lowest value, and not the smallest positive one.
  using Wide = typename std::conditional<std::is_arithmetic<T>::value, T, float>::type;
#define TORCHKILN_DEFINE(Result, name, parameters, value) static C10_HOST_DEVICE Result name parameters { return static_cast<Result>(value); }
#define TORCHKILN_OPERATOR(Result, name, sign) TORCHKILN_DEFINE(Result, name, (T a, T b), Wide(a) sign Wide(b))
#define TORCHKILN_FUNCTION(name) TORCHKILN_DEFINE(T, name, (T a), std::name(Wide(a)))
  TORCHKILN_DEFINE(T, min, (), at::numeric_limits<T>::lowest())
  TORCHKILN_DEFINE(T, max, (), at::numeric_limits<T>::max())
  TORCHKILN_DEFINE(T, lower_bound, (), at::numeric_limits<T>::lower_bound())
  TORCHKILN_DEFINE(T, upper_bound, (), at::numeric_limits<T>::upper_bound())
  TORCHKILN_OPERATOR(bool, lt, <) TORCHKILN_OPERATOR(bool, le, <=) TORCHKILN_OPERATOR(bool, eq, ==)
  TORCHKILN_OPERATOR(bool, gt, >) TORCHKILN_OPERATOR(bool, ge, >=) TORCHKILN_OPERATOR(bool, ne, !=)
  TORCHKILN_OPERATOR(T, add, +) TORCHKILN_OPERATOR(T, sub, -) TORCHKILN_OPERATOR(T, mul, *) TORCHKILN_OPERATOR(T, div, /)
  TORCHKILN_DEFINE(T, neg, (T a), -Wide(a))
  TORCHKILN_DEFINE(T, cinv, (T a), 1 / Wide(a))
  TORCHKILN_DEFINE(T, rsqrt, (T a), 1 / std::sqrt(Wide(a)))
  TORCHKILN_DEFINE(T, frac, (T a), Wide(a) - std::trunc(Wide(a)))
  TORCHKILN_DEFINE(bool, isnan, (T a), Wide(a) != Wide(a))
  TORCHKILN_DEFINE(bool, isinf, (T a), std::isinf(static_cast<double>(Wide(a))))
  TORCHKILN_FUNCTION(abs) TORCHKILN_FUNCTION(sqrt) TORCHKILN_FUNCTION(exp) TORCHKILN_FUNCTION(expm1)
  TORCHKILN_FUNCTION(log) TORCHKILN_FUNCTION(log2) TORCHKILN_FUNCTION(log10) TORCHKILN_FUNCTION(log1p)
  TORCHKILN_FUNCTION(sin) TORCHKILN_FUNCTION(cos) TORCHKILN_FUNCTION(tan) TORCHKILN_FUNCTION(tanh)
  TORCHKILN_FUNCTION(asin) TORCHKILN_FUNCTION(acos) TORCHKILN_FUNCTION(atan) TORCHKILN_FUNCTION(erf)
  TORCHKILN_FUNCTION(sinh) TORCHKILN_FUNCTION(cosh) TORCHKILN_FUNCTION(floor) TORCHKILN_FUNCTION(ceil)
  TORCHKILN_FUNCTION(trunc)
  static C10_HOST_DEVICE T pow(T a, T b) {
    static_assert(!std::is_integral<T>::value, "THCNumerics::pow is ported for floating-point types only");
    return static_cast<T>(std::pow(Wide(a), Wide(b)));
  }
#undef TORCHKILN_DEFINE
#undef TORCHKILN_OPERATOR
#undef TORCHKILN_FUNCTION
};
