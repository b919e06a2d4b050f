/* Starting CUDA, the devices' properties, errors, and the faults that strike when a kernel is launched. */
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "driver.h"

static pid_t owner;
static int device_count, gpus[MOST_GPUS];
static bool has_context[MOST_GPUS];
static cudaError_t start_error, sticky_error;
static __thread cudaError_t last_error;
static __thread int current_device;
static struct {
  char kind[32], kernel[64];
  int launch, gpu, times, launches_seen;
} fault;

/* An entry is a number, or a UUID, whose first two digits are the GPU's number. The list ends at a wrong one. */
static void find_devices(void) {
  int present = sim_number("SIM_GPUS");
  char *visible = strdup(getenv("CUDA_VISIBLE_DEVICES") ?: "0,1,2,3,4,5,6,7"), *rest = visible, *entry;
  while ((entry = strsep(&rest, ","))) {
    int gpu = -1;
    if (sscanf(entry, "GPU-%2d", &gpu) != 1) sscanf(entry, "%d", &gpu);
    if (gpu < 0 || gpu >= present || sim_is_marked("lost", gpu)) break;
    gpus[device_count++] = gpu;
  }
  free(visible);
}

CUresult cuInit(unsigned flags) {
  if (!owner) {
    owner = getpid();
    find_devices();
    sscanf(sim_text("SIM_FAULT"), "%31s %63s %d %d %d", fault.kind, fault.kernel, &fault.launch, &fault.gpu,
           &fault.times);
    bool is_too_old = sim_number("SIM_DRIVER_CUDA") / 1000 < CUDART_VERSION / 1000;
    start_error = is_too_old ? cudaErrorInsufficientDriver : device_count ? cudaSuccess : cudaErrorNoDevice;
  }
  /* As with the real driver, the fork of a process that has started CUDA cannot use it. */
  return owner == getpid() ? (CUresult)start_error : CUDA_ERROR_NOT_INITIALIZED;
}

cudaError_t sim_status(void) { return (cudaError_t)cuInit(0) ?: sticky_error; }
cudaError_t sim_fail(cudaError_t error) { return last_error = error; }
int sim_current_device(void) { return current_device; }
int sim_gpu_of(int device) { return gpus[device]; }
void sim_poison(cudaError_t error) { sticky_error = error; }

static bool strikes(const char *kernel, int device) {
  if (gpus[device] != fault.gpu || strcmp(kernel, fault.kernel) != 0) return false;
  if (strcmp(fault.kind, "invalid_image") == 0) return ++fault.launches_seen >= fault.launch;
  if (++fault.launches_seen != fault.launch) return false;
  for (int time = 0; time < fault.times; time++)
    if (sim_mark("struck", time)) return true;
  return false;
}

cudaError_t sim_launch(const char *kernel, int device) {
  REQUIRE_WORKING_CUDA();
  if (!strikes(kernel, device)) return cudaSuccess;
  if (strcmp(fault.kind, "invalid_image") == 0) return sim_fail(cudaErrorInvalidKernelImage);
  if (strcmp(fault.kind, "crash") == 0) raise(SIGSEGV);
  if (strcmp(fault.kind, "hang") == 0)
    for (volatile bool waiting = true; waiting;) continue;
  if (strcmp(fault.kind, "full") == 0) {
    sim_fill(device);
    return cudaSuccess;
  }
  if (strcmp(fault.kind, "lost") == 0) sim_mark("lost", gpus[device]);
  return sim_fail(sticky_error = cudaErrorLaunchFailure);
}

/* Only torch's launch check gets here on purpose: see `raise_launch_error` in site/simulated_kernels.py. */
static cudaError_t launch_real_kernel(void) {
  if (sticky_error || last_error) return sticky_error ?: last_error;
  fprintf(stderr, "Fatal: the simulator cannot run a compiled CUDA kernel\n");
  abort();
}
cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared,
                             cudaStream_t stream) {
  return launch_real_kernel();
}
cudaError_t __cudaLaunchKernel(void) { return launch_real_kernel(); }
cudaError_t __cudaGetKernel(void) { return cudaSuccess; }
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel, void **arguments) {
  return launch_real_kernel();
}

cudaError_t cudaPeekAtLastError(void) { return sticky_error ?: last_error; }

cudaError_t cudaGetLastError(void) {
  cudaError_t error = cudaPeekAtLastError();
  last_error = cudaSuccess;
  return error;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
  const char *(*of_runtime)(cudaError_t) = dlsym(dlopen("libcudart.so.13", RTLD_NOW), "cudaGetErrorString");
  *text = of_runtime((cudaError_t)error);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
  *count = device_count;
  return owner == getpid() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

cudaError_t cudaGetDeviceCount(int *count) {
  cudaError_t error = (cudaError_t)cuInit(0);
  *count = error ? 0 : device_count;
  return error ? sim_fail(error) : cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
  cudaError_t error = (cudaError_t)cuInit(0);
  *device = current_device;
  return error ? sim_fail(error) : cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  cudaError_t error = (cudaError_t)cuInit(0);
  if (error || device >= device_count) return sim_fail(error ?: cudaErrorInvalidDevice);
  has_context[current_device = device] = true;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  REQUIRE_WORKING_CUDA();
  *properties = (struct cudaDeviceProp){
      .major = sim_number("SIM_CAPABILITY") / 10,
      .minor = sim_number("SIM_CAPABILITY") % 10,
      .totalGlobalMem = sim_total_bytes(),
      .multiProcessorCount = 40,
      .warpSize = 32,
      .maxThreadsPerBlock = 1024,
      .maxThreadsPerMultiProcessor = 1024,
      .uuid.bytes[0] = gpus[device],
      .pciBusID = gpus[device],
  };
  snprintf(properties->name, sizeof properties->name, "%s", sim_text("SIM_NAME"));
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
  *value = 0;
  return cudaSuccess;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  *value = 0;
  return CUDA_SUCCESS;
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) {
  *can = !sim_is("SIM_PEERS", "absent");
  return cudaSuccess;
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) { return cudaSuccess; }

cudaError_t cudaDriverGetVersion(int *version) {
  *version = sim_number("SIM_DRIVER_CUDA");
  return cudaSuccess;
}

CUresult cuDriverGetVersion(int *version) { return (CUresult)cudaDriverGetVersion(version); }

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
  *flags = 0;
  *is_active = has_context[device];
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  *context = (CUcontext)&owner;
  return CUDA_SUCCESS;
}

static CUresult not_supported(void) { return CUDA_ERROR_NOT_SUPPORTED; }

/* torch finds the driver's functions through this. */
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *result) {
  *function = dlsym(RTLD_DEFAULT, name) ?: (void *)not_supported;
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}
