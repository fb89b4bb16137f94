//: scalar_type_of_type
namespace detail {
template <class Type>
auto scalar_type(const Type& type) -> decltype(type.scalarType()) { return type.scalarType(); }
}
