// Turns tensors into rows: checks them, and gives every array of a row the same dense layout.
#pragma once

#include <ATen/core/Tensor.h>
#if __has_include(<ATen/ops/empty_strided.h>)
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#else
#include <ATen/Functions.h>
#endif

#include <utility>
#include <vector>

#include "work.h"

namespace diffadam {

inline void check_dense(const at::Tensor& tensor, const char* name) {
  TORCH_CHECK(tensor.layout() == at::kStrided, "diffadam needs dense tensors, but ", name,
              " has layout ", tensor.layout(), ". For sparse gradients use torch.optim.SparseAdam.");
}

// What a parameter asks of the tensors that go with it.
class Template {
 public:
  Template(const at::Tensor& param, at::Device device) : param_(param) {
    check_dense(param, "a parameter");
    TORCH_CHECK(param.device() == device, "diffadam expected every parameter of this call on ",
                device, ", but one is on ", param.device(), ".");
    moment_type_ = param.scalar_type();
    switch (param.scalar_type()) {
      case at::kFloat: case at::kComplexFloat: dtype_ = kFloat32; break;
      case at::kDouble: case at::kComplexDouble: dtype_ = kFloat64; break;
      case at::kHalf: dtype_ = kFloat16; moment_type_ = at::kFloat; break;
      case at::kBFloat16: dtype_ = kBFloat16; moment_type_ = at::kFloat; break;
      default:
        TORCH_CHECK(false, "diffadam supports float16, bfloat16, float32, float64, complex64 and "
                    "complex128 parameters, not ", param.scalar_type(), ".");
    }
    dense_ = param.is_non_overlapping_and_dense();
  }

  // A complex number is two real ones, as in torch.optim.
  Row row() const {
    return {{}, param_.numel() * (param_.is_complex() ? 2 : 1), dtype_, {1, 1}, nullptr};
  }

  void check(const at::Tensor& tensor, bool is_moment, const char* name) const {
    check_dense(tensor, name);
    TORCH_CHECK(tensor.sizes() == param_.sizes() && tensor.device() == param_.device() &&
                    tensor.scalar_type() == type(is_moment),
                "diffadam: for a ", param_.scalar_type(), " parameter of shape ", param_.sizes(),
                " on ", param_.device(), ", ", name, " must be ", type(is_moment),
                " with that shape and device, but it is ", tensor.scalar_type(), " of shape ",
                tensor.sizes(), " on ", tensor.device(), ".");
  }

  bool fits(const at::Tensor& tensor) const {
    if (tensor.is_conj() || tensor.is_neg()) return false;
    if (!dense_ || param_.is_contiguous()) return tensor.is_contiguous();
    const at::IntArrayRef sizes = param_.sizes(), wanted = param_.strides(), got = tensor.strides();
    for (size_t axis = 0; axis < sizes.size(); ++axis) {
      if (sizes[axis] > 1 && wanted[axis] != got[axis]) return false;
    }
    return true;
  }

  at::Tensor allocate(bool is_moment) const {
    const at::TensorOptions options = param_.options().dtype(type(is_moment));
    return dense_ ? at::empty_strided(param_.sizes(), param_.strides(), options)
                  : at::empty(param_.sizes(), options);
  }

 private:
  at::ScalarType type(bool is_moment) const {
    return is_moment ? moment_type_ : param_.scalar_type();
  }

  const at::Tensor& param_;
  Dtype dtype_;
  at::ScalarType moment_type_;
  bool dense_;
};

// Stands a copy in for each tensor whose layout does not fit its parameter's.
class Staging {
 public:
  void* address(const Template& like, const at::Tensor& tensor, Slots slots, int slot,
                const char* name) {
    const bool is_moment = has(slots.moments, slot);
    like.check(tensor, is_moment, name);
    if (like.fits(tensor)) return tensor.data_ptr();
    at::Tensor copy = like.allocate(is_moment);
    copy.copy_(tensor);
    copies_.emplace_back(copy, has(slots.writes, slot) ? &tensor : nullptr);
    return copy.data_ptr();
  }

  void write_back() const {
    for (const auto& copy : copies_) {
      if (copy.second) copy.second->copy_(copy.first);
    }
  }

 private:
  std::vector<std::pair<at::Tensor, const at::Tensor*>> copies_;
};

}  // namespace diffadam
