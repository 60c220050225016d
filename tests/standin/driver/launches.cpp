// Launching work. A kernel is checked and logged, and does nothing.
#include <cuda.h>

#include <unordered_map>

#include "standin.h"

using namespace standin;

namespace {

// What stood between <<< and >>>.
thread_local cudaLaunchConfig_t pushed;

// Torch's libraries register their kernels as they load, which may be before this file's globals exist.
std::unordered_map<const void*, const char*>& kernel_names() {
  static auto* names = new std::unordered_map<const void*, const char*>;
  return *names;
}

bool within(dim3 size, const int limits[3]) {
  bool empty = !size.x || !size.y || !size.z;
  return !empty && size.x <= unsigned(limits[0]) && size.y <= unsigned(limits[1]) && size.z <= unsigned(limits[2]);
}

bool fits_the_device(dim3 grid, dim3 block, size_t shared_memory) {
  cudaDeviceProp limits;
  cudaGetDeviceProperties(&limits, current_device());
  return within(grid, limits.maxGridSize) && within(block, limits.maxThreadsDim) &&
         block.x * block.y * block.z <= unsigned(limits.maxThreadsPerBlock) &&
         shared_memory <= limits.sharedMemPerBlockOptin;
}

// Gloo's threads move a sum between host and device while the next step is captured. That is none of its work.
bool is_other_threads_transfer(const std::string& kind, const std::string& detail) {
  bool is_transfer = kind == "copy" && detail.rfind("to-", 0) == 0;
  return is_transfer && open_capture()->thread != std::this_thread::get_id();
}

}  // namespace

cudaError_t standin::launch(cudaStream_t stream, const std::string& kind, const std::string& detail) {
  CHECK(use_context());
  if (cudaGraph_t capture = stream_of(stream).capture) {
    if (capture->broken) {
      return fail(cudaErrorStreamCaptureInvalidated);
    }
    capture->nodes++;
    log("node", kind + " " + detail);
    return cudaSuccess;
  }
  if (open_capture() && !is_other_threads_transfer(kind, detail)) {
    log_fault("work escapes the capture: " + kind + " " + detail);
  }
  log(kind, detail);
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t shared_memory,
                             cudaStream_t stream) {
  CHECK(use_context());
  auto registered = kernel_names().find(kernel);
  std::string name = registered == kernel_names().end() ? "unknown" : registered->second;
  if (!fits_the_device(grid, block, shared_memory)) {
    log_fault("a launch beyond the device's limits: " + name);
    return fail(cudaErrorInvalidConfiguration);
  }
  if (!is_default(stream) && stream->device != current_device()) {
    log_fault("a launch on another device's stream: " + name);
  }
  return launch(stream, "kernel", name);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void** arguments) {
  return cudaLaunchKernel(kernel, config->gridDim, config->blockDim, arguments, config->dynamicSmemBytes,
                          config->stream);
}

CUresult cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        CUstream stream, void**, void**) {
  return CUresult(launch(stream, "kernel", "compiled at run time"));
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->ptxVersion = 90;
  attributes->binaryVersion = 90;
  attributes->numRegs = 32;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  *blocks = 4;
  return cudaSuccess;
}

// The calls that nvcc writes into a program. No public header declares them.
extern "C" {

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name) {
  kernel_names()[kernel] = name;
}

cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  *handle = kernel;
  return cudaSuccess;
}

cudaError_t __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_memory, cudaStream_t stream) {
  pushed = {grid, block, shared_memory, stream};
  return cudaSuccess;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_memory, cudaStream_t* stream) {
  *grid = pushed.gridDim;
  *block = pushed.blockDim;
  *shared_memory = pushed.dynamicSmemBytes;
  *stream = pushed.stream;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared_memory,
                               cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_memory, stream);
}

}  // extern "C"
