//: <ATen/cuda/CUDAGuard.h>
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>

//: <ATen/cuda/CUDAStream.h>
#include <c10/cuda/CUDAStream.h>

//: <ATen/CUDAGeneratorImpl.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>

//: <ATen/Type.h> <ATen/Half.h> <ATen/Allocator.h> <ATen/Error.h> <ATen/core/Macros.h> <ATen/core/Half.h>
//: <ATen/core/Type.h> <ATen/core/TensorMethods.h> <ATen/TensorMethods.h> <ATen/LegacyTHFunctionsCPU.h>
//: <c10/Device.h> <c10/DeviceGuard.h> <c10/DeviceType.h> <c10/Half.h> <c10/Stream.h>
#include <ATen/ATen.h>

//: <ATen/SparseTensorUtils.h>
#include <ATen/native/SparseTensorUtils.h>

//: <ATen/cpu/vec256/vec256.h> <ATen/cpu/vec256/functional.h> <ATen/cpu/vec256/vec256_base.h>
#include "../../../../../old-names/at.vec256.h"

//: <ATen/cudnn/Exceptions.h>
#include <ATen/cuda/Exceptions.h>

//: <c10/util/variant.h>
#include <variant>

//: <c10/util/in_place.h>
#include <utility>

//: <torch/csrc/utils/memory.h>
#include <memory>

//: <torch/csrc/jit/ir.h>
#include <torch/csrc/jit/ir/ir.h>

//: <torch/csrc/jit/custom_operator.h>
#include <torch/csrc/jit/runtime/custom_operator.h>

//: <torch/csrc/jit/operator.h>
#include <torch/csrc/jit/runtime/operator.h>

//: <torch/csrc/jit/pybind_utils.h>
#include <torch/csrc/jit/python/pybind_utils.h>

//: <torch/csrc/jit/script/module.h>
#include <torch/csrc/jit/api/module.h>
