/* NVML, as far as ftlaunch and torch ask. A handle is its GPU's number plus one. */
#include <stdio.h>

#include "machine.h"

enum { SUCCESS = 0, NOT_SUPPORTED = 3, GPU_IS_LOST = 15 };
enum { HARDWARE_THERMAL_SLOWDOWN = 0x40 };

int nvmlInit(void) { return SUCCESS; }
int nvmlInit_v2(void) { return SUCCESS; }
int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
const char *nvmlErrorString(int error) { return error == GPU_IS_LOST ? "GPU is lost" : "Not Supported"; }

int nvmlSystemGetDriverVersion(char *version, unsigned size) {
  snprintf(version, size, "%s", sim_text("SIM_DRIVER"));
  return SUCCESS;
}

int nvmlSystemGetCudaDriverVersion_v2(int *version) {
  *version = sim_number("SIM_DRIVER_CUDA");
  return SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
  *count = sim_number("SIM_GPUS");
  return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned gpu, long *handle) {
  *handle = gpu + 1;
  return sim_is_marked("lost", gpu) ? GPU_IS_LOST : SUCCESS;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *address, long *handle) {
  unsigned gpu = 0;
  sscanf(address, "%*x:%x", &gpu);
  return nvmlDeviceGetHandleByIndex_v2(gpu, handle);
}

int nvmlDeviceGetHandleByUUID(const char *uuid, long *handle) {
  unsigned gpu = 0;
  sscanf(uuid, "GPU-%2u", &gpu);
  return nvmlDeviceGetHandleByIndex_v2(gpu, handle);
}

int nvmlDeviceGetCurrentClocksThrottleReasons(long handle, unsigned long long *reasons) {
  *reasons = sim_number("SIM_HOT_GPU") == handle - 1 ? HARDWARE_THERMAL_SLOWDOWN : 0;
  return SUCCESS;
}

int nvmlDeviceGetUUID(long handle, char *uuid, unsigned size) {
  snprintf(uuid, size, "GPU-%02ld000000-0000-0000-0000-000000000000", handle - 1);
  return SUCCESS;
}

int nvmlDeviceGetName(long handle, char *name, unsigned size) {
  snprintf(name, size, "%s", sim_text("SIM_NAME"));
  return SUCCESS;
}

int nvmlDeviceGetCudaComputeCapability(long handle, int *major, int *minor) {
  *major = sim_number("SIM_CAPABILITY") / 10;
  *minor = sim_number("SIM_CAPABILITY") % 10;
  return SUCCESS;
}

typedef struct {
  unsigned long long total, free, used;
} Memory;

int nvmlDeviceGetMemoryInfo(long handle, Memory *memory) {
  size_t taken = sim_taken_bytes(handle - 1);
  *memory = (Memory){sim_total_bytes(), sim_total_bytes() - taken, taken};
  return SUCCESS;
}

/* As in a container, where other people's processes cannot be seen. */
int nvmlDeviceGetComputeRunningProcesses(long handle, unsigned *count, void *processes) { return *count = 0; }
int nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned *count, void *processes) { return *count = 0; }

int nvmlDeviceGetComputeMode(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetMigMode(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetTotalEccErrors(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetGpuFabricInfoV(void) { return SUCCESS; } /* The caller's "no fabric" stays. */
