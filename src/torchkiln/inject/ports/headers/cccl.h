//: torchkiln_functor
#include <cuda_runtime.h>
#define TORCHKILN_FUNCTOR(name, value) \
  namespace cub { struct name { template <class A, class B> __host__ __device__ auto operator()(A a, B b) const { return value; } }; }

//: cub::Sum
#include "torchkiln_functor.h"
TORCHKILN_FUNCTOR(Sum, a + b)

//: cub::Difference
#include "torchkiln_functor.h"
TORCHKILN_FUNCTOR(Difference, a - b)

//: cub::Max
#include "torchkiln_functor.h"
TORCHKILN_FUNCTOR(Max, b > a ? b : a)

//: cub::Min
#include "torchkiln_functor.h"
TORCHKILN_FUNCTOR(Min, b < a ? b : a)

//: cub::Equality
#include "torchkiln_functor.h"
TORCHKILN_FUNCTOR(Equality, a == b)

//: cub::Inequality
#include "torchkiln_functor.h"
TORCHKILN_FUNCTOR(Inequality, a != b)

//: cub::CountingInputIterator
#include <thrust/iterator/counting_iterator.h>
namespace cub { template <class Value, class Offset = void> using NAME = thrust::counting_iterator<Value>; }

//: cub::ConstantInputIterator
#include <thrust/iterator/constant_iterator.h>
namespace cub { template <class Value, class Offset = void> using NAME = thrust::constant_iterator<Value>; }

//: cub::TransformInputIterator
#include <thrust/iterator/transform_iterator.h>
namespace cub {
template <class Value, class Convert, class Input, class Offset = void>
using NAME = thrust::transform_iterator<Convert, Input, Value, Value>;
}

//: cub::DiscardOutputIterator
#include <thrust/iterator/discard_iterator.h>
namespace cub { template <class Offset = void> using NAME = thrust::discard_iterator<>; }

//: cub::LaneId
namespace cub {
__device__ inline unsigned LaneId() { unsigned lane; asm("mov.u32 %0, %%laneid;" : "=r"(lane)); return lane; }
}

//: cub::CTA_SYNC
namespace cub { __device__ inline void CTA_SYNC() { __syncthreads(); } }

//: thrust::identity
#include <cuda_runtime.h>
namespace thrust {
template <class T = void> struct identity { __host__ __device__ T operator()(const T& value) const { return value; } };
template <> struct identity<void> { template <class T> __host__ __device__ T operator()(T value) const { return value; } };
}

//: thrust::unary_function
namespace thrust { template <class A, class R> struct unary_function { using argument_type = A; using result_type = R; }; }

//: thrust::binary_function
namespace thrust {
template <class A, class B, class R> struct binary_function { using first_argument_type = A; using second_argument_type = B; using result_type = R; };
}
