/* CUDA graphs. A graph is a number here; simulated_graphs.py records its kernels, and is called to replay them. */
#include "driver.h"

static cudaStream_t captured_stream;
static long capture; /* The graph that is being captured, or 0. */
static long graphs;
static bool is_invalidated;
static void (*end_capture)(long graph);
static int (*replay)(long graph);

void sim_serve_graphs(void (*on_end)(long), int (*on_replay)(long)) {
  end_capture = on_end;
  replay = on_replay;
}

long sim_capture(void) { return capture; }
void sim_invalidate_capture(void) { is_invalidated = true; }

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  REQUIRE_WORKING_CUDA();
  if (!stream) return sim_fail(cudaErrorStreamCaptureUnsupported);
  captured_stream = stream;
  capture = ++graphs;
  is_invalidated = false;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  *graph = (cudaGraph_t)capture;
  capture = 0;
  end_capture((long)*graph);
  if (is_invalidated) return sim_fail(cudaErrorStreamCaptureInvalidated);
  return sim_launch("cudaStreamEndCapture", sim_current_device());
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  *status = capture && stream == captured_stream ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges,
                                     size_t *count) {
  if (id) *id = capture;
  if (graph) *graph = (cudaGraph_t)capture;
  if (count) *count = 0;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
  *count = 1; /* torch only asks whether there are any. */
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long flags) {
  *executable = (cudaGraphExec_t)graph;
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  cudaError_t error = sim_launch("cudaGraphLaunch", sim_current_device());
  if (error) return error;
  return replay((long)executable) ? cudaSuccess : sim_fail(cudaErrorIllegalAddress);
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) { return cudaSuccess; }
cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) { return cudaSuccess; }
