// Stream capture and graphs, by CUDA's documented rules. A process has one capture open at a time.
// A graph here is only a count of nodes; standin_values.py keeps the operations and replays them.
#include <utility>

#include "standin.h"

using namespace standin;

namespace {

cudaGraph_t capture_under_way = nullptr;
unsigned long long captures_begun = 0;
// The capture that this thread began, unless it asked for relaxed rules.
thread_local cudaGraph_t strict_capture = nullptr;
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

}  // namespace

cudaGraph_t standin::open_capture() {
  return capture_under_way;
}

cudaError_t standin::break_capture(cudaGraph_t capture, const std::string& action, cudaError_t error) {
  capture->broken = true;
  log_fault(action + " during a capture");
  return fail(error);
}

// For the calls that CUDA names "potentially unsafe".
cudaError_t standin::refuse_while_capturing(const std::string& action) {
  if (strict_capture && thread_mode != cudaStreamCaptureModeRelaxed) {
    return break_capture(strict_capture, action, cudaErrorStreamCaptureUnsupported);
  }
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  if (is_default(stream)) {
    return fail(cudaErrorStreamCaptureUnsupported);
  }
  captures_begun++;
  capture_under_way = new CUgraph_st{captures_begun};
  stream->capture = capture_under_way;
  strict_capture = mode == cudaStreamCaptureModeRelaxed ? nullptr : capture_under_way;
  log("capture");
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  cudaGraph_t capture = stream_of(stream).capture;
  if (!capture) {
    return fail(cudaErrorIllegalState);
  }
  release_captured_streams();
  capture_under_way = nullptr;
  strict_capture = nullptr;
  if (capture->broken) {
    *graph = nullptr;
    return fail(cudaErrorStreamCaptureInvalidated);
  }
  *graph = capture;
  log("graph", std::to_string(capture->nodes));
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  cudaGraph_t capture = stream_of(stream).capture;
  if (!capture) {
    *status = cudaStreamCaptureStatusNone;
  } else if (capture->broken) {
    *status = cudaStreamCaptureStatusInvalidated;
  } else {
    *status = cudaStreamCaptureStatusActive;
  }
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t** dependencies,
                                     const cudaGraphEdgeData** edges, size_t* dependency_count) {
  cudaGraph_t capture = stream_of(stream).capture;
  if (id) {
    *id = capture ? capture->id : 0;
  }
  if (graph) {
    *graph = capture;
  }
  if (dependencies) {
    *dependencies = nullptr;
  }
  if (edges) {
    *edges = nullptr;
  }
  if (dependency_count) {
    *dependency_count = 0;
  }
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = graph->nodes;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  *executable = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  cudaGraph_t graph = reinterpret_cast<cudaGraph_t>(executable);
  CHECK(launch(stream, "replay", std::to_string(graph->nodes)));
  keep_busy(stream, "STANDIN_GRAPH_US");
  return cudaSuccess;
}
