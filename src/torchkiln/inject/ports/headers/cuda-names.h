//: cudaThreadSynchronize
#define cudaThreadSynchronize cudaDeviceSynchronize

//: cudaThreadExit
#define cudaThreadExit cudaDeviceReset

//: cudaThreadSetLimit
#define cudaThreadSetLimit cudaDeviceSetLimit

//: cudaThreadGetLimit
#define cudaThreadGetLimit cudaDeviceGetLimit

//: cudaThreadSetCacheConfig
#define cudaThreadSetCacheConfig cudaDeviceSetCacheConfig

//: <nvToolsExt.h>
#include <nvtx3/nvToolsExt.h>

//: <nvToolsExtCuda.h>
#include <nvtx3/nvToolsExtCuda.h>

//: <nvToolsExtCudaRt.h>
#include <nvtx3/nvToolsExtCudaRt.h>

//: <math_functions.hpp> <device_functions.hpp>
#include <cuda_runtime.h>
