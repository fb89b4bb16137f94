//: FLT_MAX FLT_MIN FLT_EPSILON DBL_MAX DBL_MIN DBL_EPSILON
#include <float.h>
//: INT_MAX INT_MIN UINT_MAX LONG_MAX LONG_MIN LLONG_MAX LLONG_MIN SHRT_MAX CHAR_BIT
#include <limits.h>
//: int8_t int16_t int32_t int64_t uint8_t uint16_t uint32_t uint64_t uintptr_t intptr_t INT32_MAX INT64_MAX
//: UINT32_MAX UINT64_MAX SIZE_MAX
#include <stdint.h>
//: printf fprintf sprintf snprintf stderr stdout FILE
#include <stdio.h>
//: exit malloc calloc free rand srand EXIT_FAILURE
#include <stdlib.h>
//: memcpy memset memcmp memmove strlen strcmp
#include <string.h>
//: assert
#include <assert.h>
//: M_PI INFINITY NAN
#include <math.h>
//: std:: int8_t int16_t int32_t int64_t uint8_t uint16_t uint32_t uint64_t uintptr_t intptr_t
#include <cstdint>
//: std:: memcpy memset memcmp memmove strlen strcmp
#include <cstring>
//: std:: printf fprintf snprintf
#include <cstdio>
//: std:: sqrt exp log pow floor ceil round fabs isnan isinf isfinite
#include <cmath>
//: std:: sort stable_sort nth_element min max min_element max_element fill copy find find_if transform
//: reverse unique lower_bound upper_bound all_of any_of for_each shuffle
#include <algorithm>
//: std:: accumulate iota partial_sum inner_product
#include <numeric>
//: std::numeric_limits
#include <limits>
//: std:: runtime_error invalid_argument out_of_range logic_error
#include <stdexcept>
//: std:: cout cerr endl
#include <iostream>
//: std:: setw setprecision setfill
#include <iomanip>
//: std:: stringstream ostringstream istringstream
#include <sstream>
//: std:: ifstream ofstream
#include <fstream>
//: std:: string to_string
#include <string>
//: std:: shared_ptr unique_ptr make_shared make_unique
#include <memory>
//: std:: function bind multiplies plus greater
#include <functional>
//: std:: pair make_pair exchange
#include <utility>
//: std:: tuple make_tuple tie
#include <tuple>
//: std:: mt19937 mt19937_64 random_device default_random_engine uniform_int_distribution
//: uniform_real_distribution normal_distribution
#include <random>
//: std:: mutex lock_guard unique_lock call_once once_flag
#include <mutex>
//: std:: queue priority_queue
#include <queue>
//: std:: thread this_thread
#include <thread>
//: std:: array atomic bitset chrono complex deque list map optional set stack unordered_map unordered_set
//: vector
#include <NAME>
//: at:: zeros ones empty full zeros_like ones_like empty_like
#include <ATen/ATen.h>
//: AT_DISPATCH_FLOATING_TYPES AT_DISPATCH_FLOATING_TYPES_AND_HALF AT_DISPATCH_ALL_TYPES
#include <ATen/Dispatch.h>
//: at::acc_type
#include <ATen/AccumulateType.h>
//: at:: parallel_for get_num_threads get_thread_num
#include <ATen/Parallel.h>
//: at:: TensorArg CheckedFrom checkAllSameGPU checkAllSameType checkContiguous checkDim
#include <ATen/TensorUtils.h>
//: at::cuda:: getCurrentCUDAStream getDefaultCUDAStream CUDAStream getCurrentDeviceProperties
//: getDeviceProperties getCurrentCUDABlasHandle getCurrentCUDASparseHandle current_device warp_size
#include <ATen/cuda/CUDAContext.h>
//: AT_CUDA_CHECK TORCH_CUDABLAS_CHECK
#include <ATen/cuda/Exceptions.h>
//: at::cuda:: ATenCeilDiv CUDA_tensor_apply2 getApplyGrid getApplyBlock
#include <ATen/cuda/CUDAApplyUtils.cuh>
//: at::CUDAGeneratorImpl at::cuda::detail::getDefaultCUDAGenerator
#include <ATen/cuda/CUDAGeneratorImpl.h>
//: at::cuda::philox::unpack
#include <ATen/cuda/CUDAGraphsUtils.cuh>
//: at::cuda::detail:: TensorInfo getTensorInfo canUse32BitIndexMath
#include <ATen/cuda/detail/IndexUtils.cuh>
//: at::numeric_limits
#include <ATen/cuda/NumericLimits.cuh>
//: gpuAtomicAdd
#include <THC/THCAtomics.cuh>
//: WARP_SHFL WARP_SHFL_DOWN WARP_SHFL_UP WARP_SHFL_XOR WARP_BALLOT doLdg
#include <THC/THCDeviceUtils.cuh>
//: C10_CUDA_CHECK
#include <c10/cuda/CUDAException.h>
//: c10::cuda:: CUDAGuard OptionalCUDAGuard CUDAStreamGuard
#include <c10/cuda/CUDAGuard.h>
//: c10::cuda::CUDACachingAllocator:: raw_alloc raw_delete get emptyCache
#include <c10/cuda/CUDACachingAllocator.h>
//: c10:: optional nullopt make_optional
#include <c10/util/Optional.h>
//: cudaStream_t cudaError_t cudaGetLastError cudaSuccess cudaDeviceSynchronize
#include <cuda_runtime.h>
//: __half __half2 half2
#include <cuda_fp16.h>
//: cudaProfilerStart cudaProfilerStop
#include <cuda_profiler_api.h>
//: thrust:: device host seq cuda::par
#include <thrust/execution_policy.h>
//: thrust:: sort sort_by_key stable_sort stable_sort_by_key
#include <thrust/sort.h>
//: thrust:: unique unique_by_key unique_copy unique_by_key_copy
#include <thrust/unique.h>
//: thrust:: remove remove_if remove_copy_if
#include <thrust/remove.h>
//: thrust:: reduce reduce_by_key
#include <thrust/reduce.h>
//: thrust:: inclusive_scan exclusive_scan inclusive_scan_by_key exclusive_scan_by_key
#include <thrust/scan.h>
//: thrust:: min max min_element max_element minmax_element
#include <thrust/extrema.h>
//: thrust:: lower_bound upper_bound binary_search
#include <thrust/binary_search.h>
//: thrust:: plus minus multiplies greater less equal_to maximum minimum
#include <thrust/functional.h>
//: thrust:: copy copy_if copy_n
#include <thrust/copy.h>
//: thrust:: count count_if
#include <thrust/count.h>
//: thrust:: fill fill_n
#include <thrust/fill.h>
//: thrust:: tuple make_tuple get tie
#include <thrust/tuple.h>
//: thrust:: pair make_pair
#include <thrust/pair.h>
//: thrust:: device_ptr device_pointer_cast raw_pointer_cast
#include <thrust/device_ptr.h>
//: thrust:: device_vector host_vector sequence transform transform_reduce for_each gather scatter distance
//: swap reverse adjacent_difference inner_product
#include <thrust/NAME.h>
//: thrust:: counting_iterator make_counting_iterator
#include <thrust/iterator/counting_iterator.h>
//: thrust:: constant_iterator make_constant_iterator
#include <thrust/iterator/constant_iterator.h>
//: thrust:: discard_iterator make_discard_iterator
#include <thrust/iterator/discard_iterator.h>
//: thrust:: transform_iterator make_transform_iterator
#include <thrust/iterator/transform_iterator.h>
//: thrust:: zip_iterator make_zip_iterator
#include <thrust/iterator/zip_iterator.h>
