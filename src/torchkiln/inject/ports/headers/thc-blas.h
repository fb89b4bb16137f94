// By way of ATen, which runs on the current stream and needs no further library at the link.

//: torchkiln_blas
#include <ATen/ATen.h>
namespace torchkiln {
// A column-major matrix over memory that stays the caller's. `trans` says how it is stored.
template <class T>
at::Tensor matrix(at::DeviceType device, const T* data, char trans, int64_t rows, int64_t columns, int64_t ld) {
  const auto options = at::TensorOptions(device).dtype<T>();
  if (rows == 0 || columns == 0) return at::empty({rows, columns}, options);
  const bool is_plain = trans == 'n' || trans == 'N';
  TORCH_CHECK(is_plain || trans == 't' || trans == 'T' || trans == 'c' || trans == 'C', "trans is not n, t or c");
  if (!is_plain) return matrix(device, data, 'n', columns, rows, ld).t();
  return at::from_blob(const_cast<T*>(data), {rows, columns}, {1, columns == 1 ? rows : ld}, options);
}

template <class T> at::Tensor vector(at::DeviceType device, const T* data, int64_t size, int64_t step) {
  return matrix(device, data, 'n', 1, size, step).select(0, 0);
}

template <class T> struct Same { using type = T; };
template <class T> using Factor = typename Same<T>::type;

template <class T>
void gemm(at::DeviceType on, char ta, char tb, int64_t m, int64_t n, int64_t k, Factor<T> alpha,
          const Factor<T>* a, int64_t lda, const Factor<T>* b, int64_t ldb, Factor<T> beta, T* c, int64_t ldc) {
  matrix(on, c, 'n', m, n, ldc).addmm_(matrix(on, a, ta, m, k, lda), matrix(on, b, tb, k, n, ldb), beta, alpha);
}

template <class T>
void gemv(at::DeviceType on, char trans, int64_t m, int64_t n, Factor<T> alpha, const Factor<T>* a, int64_t lda,
          const Factor<T>* x, int64_t incx, Factor<T> beta, T* y, int64_t incy) {
  if (trans != 'n' && trans != 'N') std::swap(m, n);
  vector(on, y, m, incy).addmv_(matrix(on, a, trans, m, n, lda), vector(on, x, n, incx), beta, alpha);
}

template <class T>
void ger(at::DeviceType on, int64_t m, int64_t n, Factor<T> alpha, const Factor<T>* x, int64_t incx,
         const Factor<T>* y, int64_t incy, T* a, int64_t lda) {
  matrix(on, a, 'n', m, n, lda).addr_(vector(on, x, m, incx), vector(on, y, n, incy), 1, alpha);
}

template <class T> T dot(at::DeviceType on, int64_t n, const T* x, int64_t incx, const Factor<T>* y, int64_t incy) {
  return vector(on, x, n, incx).dot(vector(on, y, n, incy)).template item<T>();
}

template <class T>
void axpy(at::DeviceType on, int64_t n, Factor<T> alpha, const Factor<T>* x, int64_t incx, T* y, int64_t incy) {
  vector(on, y, n, incy).add_(vector(on, x, n, incx), alpha);
}
}

//: THCudaBlas_Sgemm THCudaBlas_Dgemm THCudaBlas_Hgemm
#include "torchkiln_blas.h"
template <class... Rest> void NAME(const void*, Rest... rest) { torchkiln::gemm(at::kCUDA, rest...); }

//: THCudaBlas_Sgemv THCudaBlas_Dgemv
#include "torchkiln_blas.h"
template <class... Rest> void NAME(const void*, Rest... rest) { torchkiln::gemv(at::kCUDA, rest...); }

//: THCudaBlas_Sger THCudaBlas_Dger
#include "torchkiln_blas.h"
template <class... Rest> void NAME(const void*, Rest... rest) { torchkiln::ger(at::kCUDA, rest...); }

//: THCudaBlas_Sdot THCudaBlas_Ddot THCudaBlas_Hdot
#include "torchkiln_blas.h"
template <class... Rest> auto NAME(const void*, Rest... rest) { return torchkiln::dot(at::kCUDA, rest...); }

//: THCudaBlas_SgemmStridedBatched THCudaBlas_DgemmStridedBatched THCudaBlas_HgemmStridedBatched
#include "torchkiln_blas.h"
template <class T>
void NAME(const void*, char ta, char tb, int64_t m, int64_t n, int64_t k, torchkiln::Factor<T> alpha,
          const torchkiln::Factor<T>* a, int64_t lda, int64_t a_step, const torchkiln::Factor<T>* b, int64_t ldb,
          int64_t b_step, torchkiln::Factor<T> beta, T* c, int64_t ldc, int64_t c_step, int64_t count) {
  const auto batch = [&](const T* data, char trans, int64_t rows, int64_t columns, int64_t ld, int64_t step) {
    const auto one = torchkiln::matrix(at::kCUDA, data, trans, rows, columns, ld);
    if (one.numel() == 0 || count == 0) return one.new_empty({count, rows, columns});
    return at::from_blob(one.data_ptr(), {count, rows, columns}, {step, one.stride(0), one.stride(1)}, one.options());
  };
  batch(c, 'n', m, n, ldc, c_step).baddbmm_(batch(a, ta, m, k, lda, a_step), batch(b, tb, k, n, ldb, b_step), beta, alpha);
}

//: THCudaBlas_SgemmBatched THCudaBlas_DgemmBatched
#include "torchkiln_blas.h"
template <class T>
void NAME(const void*, char ta, char tb, int64_t m, int64_t n, int64_t k, torchkiln::Factor<T> alpha,
          const torchkiln::Factor<T>* const* a, int64_t lda, const torchkiln::Factor<T>* const* b, int64_t ldb,
          torchkiln::Factor<T> beta, T* const* c, int64_t ldc, int64_t count) {
  // The three lists of addresses lie on the GPU.
  const auto list = [&](const void* data) { return torchkiln::vector(at::kCUDA, static_cast<const int64_t*>(data), count, 1); };
  const at::Tensor lists = at::stack({list(a), list(b), list(c)}).cpu();
  T* const* address = static_cast<T* const*>(lists.data_ptr());
  for (int64_t i = 0; i < count; ++i)
    torchkiln::gemm(at::kCUDA, ta, tb, m, n, k, alpha, address[i], lda, address[count + i], ldb, beta, address[2 * count + i], ldc);
}

//: THFloatBlas_gemm THDoubleBlas_gemm
#include "torchkiln_blas.h"
template <class... All> void NAME(All... all) { torchkiln::gemm(at::kCPU, all...); }

//: THFloatBlas_gemv THDoubleBlas_gemv
#include "torchkiln_blas.h"
template <class... All> void NAME(All... all) { torchkiln::gemv(at::kCPU, all...); }

//: THFloatBlas_ger THDoubleBlas_ger
#include "torchkiln_blas.h"
template <class... All> void NAME(All... all) { torchkiln::ger(at::kCPU, all...); }

//: THFloatBlas_dot THDoubleBlas_dot
#include "torchkiln_blas.h"
template <class... All> auto NAME(All... all) { return torchkiln::dot(at::kCPU, all...); }

//: THFloatBlas_axpy THDoubleBlas_axpy
#include "torchkiln_blas.h"
template <class... All> void NAME(All... all) { torchkiln::axpy(at::kCPU, all...); }
