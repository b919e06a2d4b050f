/* All work is done when its call returns, so streams and events only have to report a poisoned process. */
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "driver.h"

static void *new_handle(void) {
  static atomic_long handles;
  return (void *)(64 * ++handles);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
  *stream = new_handle();
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  *event = calloc(1, sizeof(double)); /* when it was recorded, in milliseconds */
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -3;
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = *(double *)end - *(double *)start;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void) { return sim_status(); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return sim_status(); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return sim_status(); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return sim_status(); }
cudaError_t cudaEventQuery(cudaEvent_t event) { return sim_status(); }

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) { return cudaSuccess; }
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  *(double *)event = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  free(event);
  return cudaSuccess;
}
cudaError_t cudaMemPrefetchAsync(const void *start, size_t size, struct cudaMemLocation location, unsigned flags,
                                 cudaStream_t stream) {
  return cudaSuccess;
}
