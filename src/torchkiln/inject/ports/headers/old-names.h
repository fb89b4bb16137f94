//: at::get_max_threads
#include <ATen/Parallel.h>
namespace at { inline int get_max_threads() { return get_num_threads(); } }

//: at::max_values
#include <ATen/ATen.h>
namespace at { inline Tensor max_values(const Tensor& self, IntArrayRef dim, bool keepdim = false) { return amax(self, dim, keepdim); } }

//: at::min_values
#include <ATen/ATen.h>
namespace at { inline Tensor min_values(const Tensor& self, IntArrayRef dim, bool keepdim = false) { return amin(self, dim, keepdim); } }

//: at::vec256
#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>
namespace at { namespace vec256 {
using namespace vec;
template <class T> using Vec256 = vec::Vectorized<T>;
} }

//: torch::autograd::as_variable_ref
#include <ATen/ATen.h>
namespace torch { namespace autograd {
inline at::Tensor& as_variable_ref(at::Tensor& tensor) { return tensor; }
inline const at::Tensor& as_variable_ref(const at::Tensor& tensor) { return tensor; }
} }

//: jit_register_operators
// The class that took a name and a function moved up a namespace, and another one has its old name.
#include <torch/script.h>
namespace c10 { using torchkiln_RegisterOperators = RegisterOperators; }
namespace torch {
using c10::torchkiln_RegisterOperators;
namespace jit { using c10::torchkiln_RegisterOperators; }
}
#define RegisterOperators torchkiln_RegisterOperators

//: c10::guts:: make_unique to_string array conjunction disjunction negation bool_constant void_t
//: enable_if_t decay_t remove_cv_t remove_reference_t index_sequence make_index_sequence
#include <array>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>
namespace c10 { namespace guts { using std::NAME; } }

//: c10:: variant get_if holds_alternative visit monostate in_place to_string stoi stoll stod
#include <string>
#include <utility>
#include <variant>
namespace c10 { using std::NAME; }

//: torch::make_unique
#include <memory>
namespace torch { using std::make_unique; }

//: factories_of_type
#include <ATen/ATen.h>
namespace at {
inline Tensor zeros(const DeprecatedTypeProperties& type, IntArrayRef size) { return zeros(size, type.options()); }
inline Tensor ones(const DeprecatedTypeProperties& type, IntArrayRef size) { return ones(size, type.options()); }
}

//: maps_with_references
// An operation could take its vectors by reference. These are more special than torch's templates, and so win.
#include <ATen/cpu/vec/functional.h>
#include <type_traits>
namespace at { namespace vec {
#define TORCHKILN_BY_VALUE(...) \
  template <class Op, std::enable_if_t<!std::is_invocable_v<Op, __VA_ARGS__>, int> = 0>
#define TORCHKILN_MAPS(T, V)                                                                        \
  TORCHKILN_BY_VALUE(V, V) void map2(const Op& op, T* out, const T* a, const T* b, int64_t size) {  \
    map2([&](V x, V y) { return op(x, y); }, out, a, b, size);                                      \
  }                                                                                                 \
  TORCHKILN_BY_VALUE(V, V, V) void map3(const Op& op, T* out, const T* a, const T* b, const T* c, int64_t size) { \
    map3([&](V x, V y, V z) { return op(x, y, z); }, out, a, b, c, size);                           \
  }
TORCHKILN_MAPS(float, Vectorized<float>)
TORCHKILN_MAPS(double, Vectorized<double>)
#undef TORCHKILN_MAPS
#undef TORCHKILN_BY_VALUE
} }
