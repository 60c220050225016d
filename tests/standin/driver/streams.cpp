// Streams and events. Results are there at once, but each stream has a clock that says when a GPU would
// have them. Waits follow that clock, and events read it.
#include <algorithm>
#include <chrono>
#include <list>
#include <thread>

#include "standin.h"

using namespace standin;

struct CUevent_st {
  cudaGraph_t capture = nullptr;
  double time = 0;
};

namespace {

using Seconds = std::chrono::duration<double>;

std::mutex lock;
auto& created_streams = *new std::list<CUstream_st>;
CUstream_st default_streams[MOST_DEVICES];

double now() {
  return Seconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void wait_until(double time, const char* awaited) {
  log("wait", awaited);
  // In slices, because the time may be infinite.
  while (now() < time) {
    std::this_thread::sleep_for(Seconds(std::min(time - now(), 1.0)));
  }
}

double device_idle_at() {
  Lock held(lock);
  double time = idle_at(cudaStreamLegacy);
  for (const CUstream_st& stream : created_streams) {
    if (stream.device == current_device()) {
      time = std::max(time, stream.busy_until);
    }
  }
  return time;
}

// The capture in which the event was recorded, if that is still under way.
cudaGraph_t capture_of(cudaEvent_t event) {
  return event->capture == open_capture() ? event->capture : nullptr;
}

}  // namespace

bool standin::is_default(cudaStream_t stream) {
  return !stream || stream == cudaStreamLegacy || stream == cudaStreamPerThread;
}

CUstream_st& standin::stream_of(cudaStream_t stream) {
  return is_default(stream) ? default_streams[current_device()] : *stream;
}

double standin::idle_at(cudaStream_t stream) {
  return std::max(stream_of(stream).busy_until, now());
}

void standin::hold_until(cudaStream_t stream, double time) {
  stream_of(stream).busy_until = std::max(stream_of(stream).busy_until, time);
}

void standin::keep_busy(cudaStream_t stream, const char* setting_in_microseconds) {
  hold_until(stream, idle_at(stream) + number_setting(setting_in_microseconds, 0) * 1e-6);
}

void standin::release_captured_streams() {
  Lock held(lock);
  for (CUstream_st& stream : created_streams) {
    stream.capture = nullptr;
  }
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  CHECK(use_context());
  Lock held(lock);
  created_streams.push_back({current_device()});
  *stream = &created_streams.back();
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return cudaStreamCreate(stream);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return cudaStreamCreate(stream);
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  if (cudaGraph_t capture = stream_of(stream).capture) {
    return break_capture(capture, "a query of the stream", cudaErrorStreamCaptureUnsupported);
  }
  return now() < stream_of(stream).busy_until ? cudaErrorNotReady : cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  CHECK(initialise());
  if (cudaGraph_t capture = stream_of(stream).capture) {
    return break_capture(capture, "a wait for the stream", cudaErrorStreamCaptureUnsupported);
  }
  wait_until(idle_at(stream), "stream");
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  CHECK(use_context());
  if (open_capture()) {
    return break_capture(open_capture(), "a wait for the device", cudaErrorStreamCaptureUnsupported);
  }
  wait_until(device_idle_at(), "device");
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  cudaGraph_t theirs = capture_of(event);
  cudaGraph_t ours = stream_of(stream).capture;
  if (theirs && is_default(stream)) {
    return break_capture(theirs, "joining the default stream", cudaErrorStreamCaptureImplicit);
  }
  if (ours && !theirs) {
    return break_capture(ours, "a wait for uncaptured work", cudaErrorStreamCaptureIsolation);
  }
  // A stream that waits for captured work joins the capture.
  stream_of(stream).capture = theirs;
  hold_until(stream, event->time);
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  CHECK(use_context());
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return cudaEventCreate(event);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  event->capture = stream_of(stream).capture;
  event->time = idle_at(stream);
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (cudaGraph_t capture = capture_of(event)) {
    return break_capture(capture, "a query of a captured event", cudaErrorCapturedEvent);
  }
  CHECK(refuse_while_capturing("a query of an event"));
  return now() < event->time ? cudaErrorNotReady : cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  wait_until(event->time, "event");
  return cudaEventQuery(event);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  CHECK(cudaEventQuery(start));
  CHECK(cudaEventQuery(end));
  *milliseconds = (end->time - start->time) * 1e3;
  return cudaSuccess;
}
