// Device memory is host memory that is counted against STANDIN_MB. Copies happen at once.
#include <sys/mman.h>

#include <cstring>
#include <map>

#include "standin.h"

using namespace standin;

namespace {

// In place of a device's number, for pinned memory.
constexpr int HOST = -1;

struct Block {
  size_t size;
  int device;
};

std::mutex lock;
// Never destroyed, because torch frees memory while the process exits.
auto& blocks = *new std::map<const char*, Block>;
size_t used[MOST_DEVICES];
thread_local bool moves_data = true;

size_t free_memory(int device) {
  size_t taken = used[device] + (number_setting("STANDIN_TAKEN_MB", 0) << 20);
  return taken < total_memory() ? total_memory() - taken : 0;
}

cudaError_t allocate(void** address, size_t size, int device) {
  CHECK(use_context());
  CHECK(refuse_while_capturing("an allocation"));
  Lock held(lock);
  if (device != HOST && size > free_memory(device)) {
    return fail(cudaErrorMemoryAllocation);
  }
  // Pages cost nothing until they are touched. The extra byte gives an empty block an address.
  *address = mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*address == MAP_FAILED) {
    return fail(cudaErrorMemoryAllocation);
  }
  blocks[static_cast<char*>(*address)] = {size, device};
  if (device != HOST) {
    used[device] += size;
  }
  log(device == HOST ? "pin" : "malloc", std::to_string(size));
  return cudaSuccess;
}

const Block* block_holding(const char* address) {
  auto next = blocks.upper_bound(address);
  if (next == blocks.begin()) {
    return nullptr;
  }
  const auto& [start, block] = *std::prev(next);
  return address < start + block.size ? &block : nullptr;
}

std::string direction(cudaMemcpyKind kind) {
  switch (kind) {
    case cudaMemcpyHostToDevice:
      return "to-device";
    case cudaMemcpyDeviceToHost:
      return "to-host";
    default:
      return "on-device";
  }
}

}  // namespace

// standin_values.py turns this off while an operation's host code runs, whose inputs its CPU kernel still needs.
extern "C" void standin_move_data(bool on) {
  moves_data = on;
}

cudaError_t cudaMalloc(void** address, size_t size) {
  return allocate(address, size, current_device());
}

cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) {
  return allocate(address, size, HOST);
}

cudaError_t cudaFree(void* address) {
  CHECK(use_context());
  if (!address) {
    return cudaSuccess;
  }
  CHECK(refuse_while_capturing("freeing memory"));
  Lock held(lock);
  Block block = blocks.at(static_cast<char*>(address));
  blocks.erase(static_cast<char*>(address));
  if (block.device != HOST) {
    used[block.device] -= block.size;
  }
  munmap(address, block.size + 1);
  log("free", std::to_string(block.size));
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* address) {
  return cudaFree(address);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  CHECK(use_context());
  *free = free_memory(current_device());
  *total = total_memory();
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  CHECK(initialise());
  Lock held(lock);
  *attributes = {};
  if (const Block* block = block_holding(static_cast<const char*>(address))) {
    attributes->type = block->device == HOST ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = block->device == HOST ? 0 : block->device;
    attributes->devicePointer = const_cast<void*>(address);
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind, cudaStream_t stream) {
  CHECK(launch(stream, "copy", direction(kind) + " " + std::to_string(size)));
  if (stream_of(stream).capture) {
    return cudaSuccess;
  }
  if (moves_data) {
    std::memmove(to, from, size);
  } else if (kind == cudaMemcpyDeviceToHost) {
    // Host code that reads a kernel's result must not act on whatever the memory held.
    std::memset(to, 0, size);
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  CHECK(cudaMemcpyAsync(to, from, size, kind, cudaStreamLegacy));
  return cudaStreamSynchronize(cudaStreamLegacy);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemsetAsync(void* address, int value, size_t size, cudaStream_t stream) {
  CHECK(launch(stream, "memset", std::to_string(size)));
  if (moves_data && !stream_of(stream).capture) {
    std::memset(address, value, size);
  }
  return cudaSuccess;
}
