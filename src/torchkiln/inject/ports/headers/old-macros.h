//: AT_CHECK
// It was an `if` statement at first, so some code has no semicolon after it.
#include <c10/util/Exception.h>
#define AT_CHECK(...) TORCH_CHECK(__VA_ARGS__)

//: AT_WARN
#include <c10/util/Exception.h>
#define AT_WARN(...) TORCH_WARN(__VA_ARGS__)

//: AT_INDEX_ERROR
#include <c10/util/Exception.h>
#define AT_INDEX_ERROR(...) TORCH_CHECK_INDEX(false, __VA_ARGS__)

//: CHECK_EQ CHECK_NE CHECK_LE CHECK_LT CHECK_GE CHECK_GT CHECK_NOTNULL
//: DCHECK_EQ DCHECK_NE DCHECK_LE DCHECK_LT DCHECK_GE DCHECK_GT DCHECK_NOTNULL
#include <c10/util/Logging.h>
#define NAME TORCH_NAME

//: AT_DISPATCH_ALL_TYPES_AND_HALF
#define NAME(type, ...) AT_DISPATCH_ALL_TYPES_AND(at::ScalarType::Half, type, __VA_ARGS__)

//: AT_DISPATCH_ALL_TYPES_AND_HALF_AND_COMPLEX
#define NAME(type, ...) AT_DISPATCH_ALL_TYPES_AND_COMPLEX_AND(at::ScalarType::Half, type, __VA_ARGS__)

//: AT_PRIVATE_CASE_TYPE
// The form without an operator's name. The later one with a name does not compile with this.
#define AT_PRIVATE_CASE_TYPE(dtype, type, ...) \
  case dtype: {                                \
    using scalar_t = type;                     \
    return __VA_ARGS__();                      \
  }

//: CAFFE2_API TORCH_CUDA_API AT_CUDA_API AT_API
#define NAME __attribute__((visibility("default")))

//: C10_NORETURN
#define C10_NORETURN __attribute__((noreturn))

//: C10_FALLTHROUGH
#define C10_FALLTHROUGH [[fallthrough]]

//: C10_HOST_CONSTEXPR C10_CPP14_HOST_CONSTEXPR AT_CPP14_CONSTEXPR
#define NAME constexpr
