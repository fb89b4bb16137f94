// Written as one would have for torch 1.1 and CUDA 9. check.py compares each function with its meaning.
#include <ATen/ATen.h>
#include <THC/THC.h>
#include <THC/THCBlas.h>
#include <THC/THCNumerics.cuh>
#include <THC/THCThrustAllocator.cuh>
#include <cub/cub.cuh>
#include <torch/extension.h>

extern THCState* state;
using at::Tensor;

// Each takes raw column-major storage, and its leading dimension is the tensor's last stride but one.
template <class T> T* raw(Tensor t) { return t.data_ptr<T>(); }
long ld(Tensor t) { return t.stride(-2); }

void gemm(char ta, char tb, long m, long n, long k, double alpha, Tensor a, Tensor b, double beta, Tensor c) {
  const auto type = a.scalar_type();
  if (!a.is_cuda() && type == at::kFloat)
    THFloatBlas_gemm(ta, tb, m, n, k, alpha, raw<float>(a), ld(a), raw<float>(b), ld(b), beta, raw<float>(c), ld(c));
  else if (!a.is_cuda())
    THDoubleBlas_gemm(ta, tb, m, n, k, alpha, raw<double>(a), ld(a), raw<double>(b), ld(b), beta, raw<double>(c), ld(c));
  else if (type == at::kFloat)
    THCudaBlas_Sgemm(state, ta, tb, m, n, k, alpha, raw<float>(a), ld(a), raw<float>(b), ld(b), beta, raw<float>(c), ld(c));
  else if (type == at::kDouble)
    THCudaBlas_Dgemm(state, ta, tb, m, n, k, alpha, raw<double>(a), ld(a), raw<double>(b), ld(b), beta, raw<double>(c), ld(c));
  else
    THCudaBlas_Hgemm(state, ta, tb, m, n, k, alpha, raw<at::Half>(a), ld(a), raw<at::Half>(b), ld(b), beta, raw<at::Half>(c), ld(c));
}

#define BY_TYPE(x, cpu, gpu, ...)                                                                       \
  if (x.scalar_type() == at::kFloat) {                                                                  \
    using T = float;                                                                                    \
    return x.is_cuda() ? THCudaBlas_S##gpu(state, __VA_ARGS__) : THFloatBlas_##cpu(__VA_ARGS__);        \
  }                                                                                                     \
  using T = double;                                                                                     \
  return x.is_cuda() ? THCudaBlas_D##gpu(state, __VA_ARGS__) : THDoubleBlas_##cpu(__VA_ARGS__);

void gemv(char trans, long m, long n, double alpha, Tensor a, Tensor x, double beta, Tensor y) {
  BY_TYPE(a, gemv, gemv, trans, m, n, alpha, raw<T>(a), ld(a), raw<T>(x), x.stride(0), beta, raw<T>(y), y.stride(0))
}

void ger(long m, long n, double alpha, Tensor x, Tensor y, Tensor a) {
  BY_TYPE(a, ger, ger, m, n, alpha, raw<T>(x), x.stride(0), raw<T>(y), y.stride(0), raw<T>(a), ld(a))
}

double dot(Tensor x, Tensor y) {
  if (x.scalar_type() == at::kHalf)
    return THCudaBlas_Hdot(state, x.size(0), raw<at::Half>(x), x.stride(0), raw<at::Half>(y), y.stride(0));
  BY_TYPE(x, dot, dot, x.size(0), raw<T>(x), x.stride(0), raw<T>(y), y.stride(0))
}

void axpy(double alpha, Tensor x, Tensor y) {
  if (x.scalar_type() == at::kFloat) THFloatBlas_axpy(x.size(0), alpha, raw<float>(x), x.stride(0), raw<float>(y), y.stride(0));
  else THDoubleBlas_axpy(x.size(0), alpha, raw<double>(x), x.stride(0), raw<double>(y), y.stride(0));
}

void strided(char ta, char tb, long m, long n, long k, double alpha, Tensor a, Tensor b, double beta, Tensor c) {
#define STRIDED(name, T)                                                                               \
  THCudaBlas_##name(state, ta, tb, m, n, k, alpha, raw<T>(a), ld(a), a.stride(0), raw<T>(b), ld(b), b.stride(0), \
                    beta, raw<T>(c), ld(c), c.stride(0), a.size(0))
  if (a.scalar_type() == at::kFloat) STRIDED(SgemmStridedBatched, float);
  else if (a.scalar_type() == at::kDouble) STRIDED(DgemmStridedBatched, double);
  else STRIDED(HgemmStridedBatched, at::Half);
}

template <class T> T** addresses(Tensor batch) {
  std::vector<T*> each;
  for (long i = 0; i < batch.size(0); ++i) each.push_back(raw<T>(batch[i]));
  T** list = static_cast<T**>(THCudaMalloc(state, each.size() * sizeof(T*)));
  THCudaCheck(cudaMemcpyAsync(list, each.data(), each.size() * sizeof(T*), cudaMemcpyHostToDevice, THCState_getCurrentStream(state)));
  return list;
}

void listed(char ta, char tb, long m, long n, long k, double alpha, Tensor a, Tensor b, double beta, Tensor c) {
#define LISTED(name, T)                                                                                          \
  {                                                                                                              \
    T **x = addresses<T>(a), **y = addresses<T>(b), **z = addresses<T>(c);                                       \
    THCudaBlas_##name(state, ta, tb, m, n, k, alpha, (const T**)x, ld(a), (const T**)y, ld(b), beta, z, ld(c), a.size(0)); \
    for (T** list : {x, y, z}) THCudaFree(state, list);                                                          \
  }
  if (a.scalar_type() == at::kFloat) LISTED(SgemmBatched, float)
  else LISTED(DgemmBatched, double)
}

#define UNARY(X) X(neg) X(cinv) X(rsqrt) X(frac) X(isnan) X(isinf) X(abs) X(sqrt) X(exp) X(expm1) X(log) X(log2) X(log10) \
  X(log1p) X(sin) X(cos) X(tan) X(tanh) X(asin) X(acos) X(atan) X(erf) X(sinh) X(cosh) X(floor) X(ceil) X(trunc)
#define BINARY(X) X(lt) X(le) X(eq) X(gt) X(ge) X(ne) X(add) X(sub) X(mul) X(div) X(pow)
#define CONSTANT(X) X(min) X(max) X(lower_bound) X(upper_bound)

template <class T> __host__ __device__ void evaluate(T a, T b, double* out) {
#define OF_ONE(name) *out++ = ScalarConvert<T, double>::to(THCNumerics<T>::name(a));
#define OF_TWO(name) *out++ = scalar_cast<double>(THCNumerics<T>::name(a, b));
#define OF_NONE(name) *out++ = scalar_cast<double>(THCNumerics<T>::name());
  UNARY(OF_ONE) BINARY(OF_TWO) CONSTANT(OF_NONE)
}
template <class T> __global__ void evaluate_on_gpu(T a, T b, double* out) { evaluate(a, b, out); }

std::map<std::string, double> numerics(Tensor pair) {
#define QUOTED(name) #name,
  const std::vector<std::string> names{UNARY(QUOTED) BINARY(QUOTED) CONSTANT(QUOTED)};
  Tensor out = at::empty({long(names.size())}, pair.options().dtype(at::kDouble));
  AT_DISPATCH_FLOATING_TYPES_AND_HALF(pair.type(), "numerics", [&] {
    const scalar_t a = pair[0].item<scalar_t>(), b = pair[1].item<scalar_t>();
    if (pair.is_cuda()) evaluate_on_gpu<<<1, 1, 0, THCState_getCurrentStream(state)>>>(a, b, raw<double>(out));
    else evaluate(a, b, raw<double>(out));
  });
  std::map<std::string, double> found;
  for (size_t i = 0; i < names.size(); ++i) found[names[i]] = out[i].item<double>();
  return found;
}

__global__ void shuffle_kernel(int* out, int width) {
  const int lane = threadIdx.x, value = 100 + lane;
  const int old_way[] = {__shfl(value, 3, width), __shfl_up(value, 2, width), __shfl_down(value, 2, width), __shfl_xor(value, 5, width)};
  const int new_way[] = {__shfl_sync(~0u, value, 3, width), __shfl_up_sync(~0u, value, 2, width),
                         __shfl_down_sync(~0u, value, 2, width), __shfl_xor_sync(~0u, value, 5, width)};
  for (int i = 0; i < 4; ++i) out[i * 64 + lane] = old_way[i], out[256 + i * 64 + lane] = new_way[i];
}

Tensor shuffles(int width) {
  Tensor out = at::zeros({2, 4, 64}, at::device(at::kCUDA).dtype(at::kInt));
  shuffle_kernel<<<1, 64, 0, THCState_getCurrentStream(state)>>>(raw<int>(out), width);
  return out;
}

__global__ void reduce_kernel(const float* in, float* out) {
  using Reduce = cub::BlockReduce<float, 64>;
  __shared__ Reduce::TempStorage room[3];
  const float x = in[threadIdx.x];
  const float found[] = {Reduce(room[0]).Reduce(x, cub::Sum()), Reduce(room[1]).Reduce(x, cub::Max()), Reduce(room[2]).Reduce(x, cub::Min())};
  if (threadIdx.x == 0) for (int i = 0; i < 3; ++i) out[i] = found[i];
}

Tensor sum_max_min(Tensor x) {
  Tensor out = x.new_empty({3});
  reduce_kernel<<<1, 64, 0, THCState_getCurrentStream(state)>>>(raw<float>(x), raw<float>(out));
  THCudaCheck(cudaThreadSynchronize());
  return out;
}

void sort_in_place(Tensor x) {
  THCThrustAllocator allocator(state);
  thrust::sort(thrust::cuda::par(allocator).on(THCState_getCurrentStream(state)), raw<float>(x), raw<float>(x) + x.numel());
}

std::vector<long> gpu_state() {
  THCState* mine = at::globalContext().lazyInitCUDA();
  cudaStream_t of_blas, of_sparse;
  THCublasCheck(cublasGetStream(THCState_getCurrentBlasHandle(mine), &of_blas));
  THCusparseCheck(cusparseGetStream(THCState_getCurrentSparseHandle(mine), &of_sparse));
  return {long(THCState_getCurrentStream(mine)), long(THCState_getCurrentStreamOnDevice(mine, 0)), long(of_blas), long(of_sparse),
          THCState_getCurrentDeviceProperties(mine)->major, THCState_getDeviceProperties(mine, 0)->multiProcessorCount};
}

void fail(int how) {
  AT_CHECK(how != 0, "check ", 7);
  THArgCheck(how != 1, 2, "size %d", 7);
  if (how == 2) THError("error %s", "seven");
  THAssert(how != 3);
  THAssertMsg(how != 4, "assert %d", 7);
  THCudaCheck(how == 5 ? cudaErrorInvalidValue : cudaSuccess);
  THCublasCheck(how == 6 ? CUBLAS_STATUS_INVALID_VALUE : CUBLAS_STATUS_SUCCESS);
  THCusparseCheck(how == 7 ? CUSPARSE_STATUS_INVALID_VALUE : CUSPARSE_STATUS_SUCCESS);
  THCudaCheckWarn(how == 8 ? cudaErrorInvalidValue : cudaSuccess);
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
#define BIND(name) m.def(#name, &name);
  BIND(gemm) BIND(gemv) BIND(ger) BIND(dot) BIND(axpy) BIND(strided) BIND(listed) BIND(numerics) BIND(shuffles)
  BIND(sum_max_min) BIND(sort_in_place) BIND(gpu_state) BIND(fail)
  m.def("rounded", [](int a, int b) { return std::vector<int>{THCCeilDiv(a, b), THCRoundUp(a, b), THMin(a, b), THMax(a, b), TH_INDEX_BASE}; });
  m.def("filled", [](Tensor x) { return std::make_pair(at::zeros(x.type(), {2}), at::ones(x.type().toScalarType(at::kByte), {3})); });
  m.def("allocate", [](long size) { return long(THCudaMalloc(state, size)); });
  m.def("free", [](long address) { THCudaFree(state, (void*)address); });
}
