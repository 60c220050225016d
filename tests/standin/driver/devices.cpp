// Starting CUDA, and the devices and their contexts. Each device describes itself as an H100 does.
#include <cuda.h>
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <sstream>
#include <vector>

#include "standin.h"

using namespace standin;

namespace {

constexpr int STALE_DRIVER_VERSION = 11040;
constexpr int MULTIPROCESSORS = 132;

pid_t initialised_by = 0;
// The physical number of each visible device.
int visible[MOST_DEVICES];
int visible_count = 0;
bool has_context[MOST_DEVICES];
thread_local int current = 0;

// As in CUDA, CUDA_VISIBLE_DEVICES counts up to its first entry that names no device.
std::vector<int> read_visible_devices() {
  std::vector<int> present(std::min<long>(number_setting("STANDIN_GPUS", 1), MOST_DEVICES));
  std::iota(present.begin(), present.end(), 0);
  const char* chosen = std::getenv("CUDA_VISIBLE_DEVICES");
  if (!chosen) {
    return present;
  }
  std::vector<int> devices;
  std::istringstream entries(chosen);
  int device;
  while (entries >> device && std::count(present.begin(), present.end(), device)) {
    devices.push_back(device);
    present.erase(std::find(present.begin(), present.end(), device));
    entries.ignore(1, ',');
  }
  return devices;
}

cudaDeviceProp properties_of(int device) {
  cudaDeviceProp properties = {};
  std::strcpy(properties.name, "Stand-in (no GPU)");
  properties.major = number_setting("STANDIN_MAJOR", 9);
  properties.pciBusID = visible[device];
  properties.uuid.bytes[0] = visible[device];
  properties.totalGlobalMem = total_memory();
  properties.multiProcessorCount = MULTIPROCESSORS;
  properties.warpSize = 32;
  properties.maxThreadsPerBlock = 1024;
  properties.maxThreadsDim[0] = 1024;
  properties.maxThreadsDim[1] = 1024;
  properties.maxThreadsDim[2] = 64;
  properties.maxGridSize[0] = 2147483647;
  properties.maxGridSize[1] = 65535;
  properties.maxGridSize[2] = 65535;
  properties.maxThreadsPerMultiProcessor = 2048;
  properties.maxBlocksPerMultiProcessor = 32;
  properties.sharedMemPerBlock = 48 << 10;
  properties.sharedMemPerBlockOptin = 227 << 10;
  properties.sharedMemPerMultiprocessor = 228 << 10;
  properties.regsPerBlock = 65536;
  properties.regsPerMultiprocessor = 65536;
  properties.l2CacheSize = 50 << 20;
  properties.unifiedAddressing = 1;
  return properties;
}

int attribute_of(const cudaDeviceProp& properties, cudaDeviceAttr attribute) {
  switch (attribute) {
    case cudaDevAttrMaxThreadsPerBlock:
      return properties.maxThreadsPerBlock;
    case cudaDevAttrMaxGridDimX:
      return properties.maxGridSize[0];
    case cudaDevAttrMaxSharedMemoryPerBlock:
      return properties.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return properties.sharedMemPerBlockOptin;
    case cudaDevAttrWarpSize:
      return properties.warpSize;
    case cudaDevAttrMultiProcessorCount:
      return properties.multiProcessorCount;
    case cudaDevAttrMaxThreadsPerMultiProcessor:
      return properties.maxThreadsPerMultiProcessor;
    case cudaDevAttrComputeCapabilityMajor:
      return properties.major;
    default:
      return 0;
  }
}

CUresult do_nothing() {
  return CUDA_SUCCESS;
}

CUcontext context_of(int device) {
  return has_context[device] ? reinterpret_cast<CUcontext>(&has_context[device]) : nullptr;
}

}  // namespace

cudaError_t standin::initialise() {
  if (fault_is("driver")) {
    return fail(cudaErrorInsufficientDriver);
  }
  if (!initialised_by) {
    initialised_by = getpid();
    for (int device : read_visible_devices()) {
      visible[visible_count++] = device;
    }
    log("init");
  }
  if (initialised_by != getpid()) {
    log_fault("CUDA was initialised before a fork");
    return fail(cudaErrorInitializationError);
  }
  return visible_count ? cudaSuccess : fail(cudaErrorNoDevice);
}

cudaError_t standin::use_context() {
  CHECK(initialise());
  if (!has_context[current]) {
    has_context[current] = true;
    log("context", std::to_string(physical_device()));
  }
  return cudaSuccess;
}

int standin::current_device() {
  return current;
}

int standin::physical_device() {
  return visible[current];
}

size_t standin::total_memory() {
  return number_setting("STANDIN_MB", 80000) << 20;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 0;
  CHECK(initialise());
  *count = visible_count;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  CHECK(initialise());
  *device = current;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  CHECK(initialise());
  if (device < 0 || device >= visible_count) {
    return fail(cudaErrorInvalidDevice);
  }
  current = device;
  return use_context();
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  CHECK(initialise());
  *properties = properties_of(device);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  *value = attribute_of(properties_of(device), attribute);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int length, int device) {
  std::snprintf(text, length, "0000:%02x:00.0", visible[device]);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can_access, int, int) {
  *can_access = false;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = fault_is("driver") ? STALE_DRIVER_VERSION : CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  void* found = dlsym(RTLD_DEFAULT, name);
  *function = found ? found : reinterpret_cast<void*>(do_nothing);
  if (status) {
    *status = cudaDriverEntryPointSuccess;
  }
  return cudaSuccess;
}

// The driver's interface numbers its errors and attributes as the runtime's does.

CUresult cuInit(unsigned) {
  return CUresult(initialise());
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return CUresult(cudaDeviceGetAttribute(value, cudaDeviceAttr(attribute), device));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  *active = has_context[device];
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  cudaError_t error = cudaSetDevice(device);
  *context = context_of(device);
  return CUresult(error);
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = context_of(current);
  return CUDA_SUCCESS;
}
