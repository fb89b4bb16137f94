// The few calls of the CUDA driver that we need, found at run time so that nothing links to CUDA.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace diffadam {
namespace cuda {

using Handle = void*;  // a context, module, function or stream

class Driver {
 public:
  static const Driver& get() {
    static const Driver driver;
    return driver;
  }

  void check(int status, const char* action) const {
    if (status == 0) return;
    const char* text = nullptr;
    error_string(status, &text);
    throw std::runtime_error(std::string("the CUDA driver could not ") + action + ": " +
                             (text ? text : "unknown error"));
  }

  int (*init)(unsigned flags);
  int (*version)(int* version);
  int (*error_string)(int status, const char** text);
  int (*get_device)(int* device, int ordinal);
  int (*retain_primary_context)(Handle* context, int device);
  int (*push_context)(Handle context);
  int (*pop_context)(Handle* context);
  int (*load_module)(Handle* module, const char* path);
  int (*unload_module)(Handle module);
  int (*get_function)(Handle* function, Handle module, const char* name);
  int (*is_capturing)(Handle stream, int* status);
  int (*launch)(Handle function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                unsigned block_y, unsigned block_z, unsigned shared_bytes, Handle stream,
                void** arguments, void** extra);

 private:
  Driver() : library_(dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL)) {
    if (!library_) throw std::runtime_error(std::string("no CUDA driver: ") + dlerror());
    find(init, "cuInit");
    find(version, "cuDriverGetVersion");
    find(error_string, "cuGetErrorString");
    find(get_device, "cuDeviceGet");
    find(retain_primary_context, "cuDevicePrimaryCtxRetain");
    find(push_context, "cuCtxPushCurrent_v2");
    find(pop_context, "cuCtxPopCurrent_v2");
    find(load_module, "cuModuleLoad");
    find(unload_module, "cuModuleUnload");
    find(get_function, "cuModuleGetFunction");
    find(is_capturing, "cuStreamIsCapturing");
    find(launch, "cuLaunchKernel");
    check(init(0), "start");
  }

  template <class Function>
  void find(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library_, name));
    if (!function) throw std::runtime_error(std::string("the CUDA driver lacks ") + name);
  }

  void* library_;
};

// A fresh thread, such as autograd's, has no context; another may have a different device's.
class ContextGuard {
 public:
  explicit ContextGuard(Handle context) {
    Driver::get().check(Driver::get().push_context(context), "select the device");
  }
  ContextGuard(const ContextGuard&) = delete;
  ~ContextGuard() {
    Handle context;
    Driver::get().pop_context(&context);
  }
};

}  // namespace cuda
}  // namespace diffadam
