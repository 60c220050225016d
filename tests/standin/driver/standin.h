// What the parts of the stand-in share. Its exported functions are declared by NVIDIA's own headers.
#pragma once

#include <cuda_runtime_api.h>

#include <mutex>
#include <string>
#include <thread>

// Makes the calling function return an error at once.
#define CHECK(call)                 \
  if (cudaError_t error = (call)) { \
    return error;                   \
  }

// A capture that is under way, and afterwards its graph.
struct CUgraph_st {
  unsigned long long id;
  bool broken = false;
  size_t nodes = 0;
  std::thread::id thread = std::this_thread::get_id();
};

struct CUstream_st {
  int device;
  cudaGraph_t capture = nullptr;
  // When the work queued so far will be over, in seconds on the machine's monotonic clock.
  double busy_until = 0;
};

namespace standin {

constexpr int MOST_DEVICES = 16;
using Lock = std::lock_guard<std::mutex>;

// settings.cpp
std::string text_setting(const char* name);
long number_setting(const char* name, long usual);
bool fault_is(const char* name);

// log.cpp
void log(const std::string& kind, const std::string& detail = "");
void log_fault(const std::string& detail);

// errors.cpp: keeps the error for cudaGetLastError, and returns it.
cudaError_t fail(cudaError_t error);

// devices.cpp
cudaError_t initialise();
cudaError_t use_context();
int current_device();
int physical_device();
size_t total_memory();

// streams.cpp
CUstream_st& stream_of(cudaStream_t stream);
bool is_default(cudaStream_t stream);
double idle_at(cudaStream_t stream);
void hold_until(cudaStream_t stream, double time);
void keep_busy(cudaStream_t stream, const char* setting_in_microseconds);
void release_captured_streams();

// capture.cpp
cudaGraph_t open_capture();
cudaError_t break_capture(cudaGraph_t capture, const std::string& action, cudaError_t error);
cudaError_t refuse_while_capturing(const std::string& action);

// launches.cpp: every piece of work for a GPU goes through here.
cudaError_t launch(cudaStream_t stream, const std::string& kind, const std::string& detail);

}  // namespace standin
