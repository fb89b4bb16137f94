//: own_atomic_add
// Under another name the project's definition is a new function, and wins over this template.
template <class T, class Value>
__device__ inline auto torchkiln_atomicAdd(T* address, Value value) -> decltype(atomicAdd(address, value)) {
  return atomicAdd(address, value);
}
#define atomicAdd torchkiln_atomicAdd
