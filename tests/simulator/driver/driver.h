/* What the parts of the simulated libcuda share. */
#include <cuda.h>
#include <cuda_runtime_api.h>

#include "machine.h"

/* Starts CUDA if need be, and returns the error that a broken or poisoned process gets from every call. */
cudaError_t sim_status(void);
#define REQUIRE_WORKING_CUDA()           \
  do {                                   \
    cudaError_t status = sim_status();   \
    if (status) return sim_fail(status); \
  } while (0)

/* Returns `error`, and keeps it for cudaGetLastError. */
cudaError_t sim_fail(cudaError_t error);
int sim_current_device(void);
int sim_gpu_of(int device);
void sim_fill(int device);

/* Every kernel and collective announces itself here, which is where faults strike. */
cudaError_t sim_launch(const char *kernel, int device);
