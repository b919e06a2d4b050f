/* Device memory is host memory, counted against the simulated GPU's size. Pages cost nothing until they are used. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "driver.h"

#define CONTEXT_BYTES (300 * MIB)
#define GRANULARITY (2 * MIB)
#define PINNED -1
/* Shared, so that `ulimit -d` and a child's copy-on-write leave it alone. */
#define MAPPING (MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE)

typedef struct Block {
  char *start;
  size_t size;
  int device;
  struct Block *next;
} Block;

static Block *blocks;
static size_t used[MOST_GPUS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static size_t free_bytes(int device) {
  size_t held = CONTEXT_BYTES + used[device] + sim_taken_bytes(sim_gpu_of(device));
  return held < sim_total_bytes() ? sim_total_bytes() - held : 0;
}

void sim_fill(int device) { used[device] += free_bytes(device); }

static bool claim(int device, size_t size) {
  pthread_mutex_lock(&lock);
  bool fits = size <= free_bytes(device) || (sim_number("SIM_WINDOWS") && size <= sim_total_bytes());
  if (fits) used[device] += size;
  pthread_mutex_unlock(&lock);
  return fits;
}

static void release(int device, size_t size) {
  pthread_mutex_lock(&lock);
  used[device] -= size;
  pthread_mutex_unlock(&lock);
}

static cudaError_t allocate(void **start, size_t size, int device) {
  REQUIRE_WORKING_CUDA();
  if (device != PINNED && !claim(device, size)) return sim_fail(cudaErrorMemoryAllocation);
  *start = mmap(NULL, size ?: 1, PROT_READ | PROT_WRITE, MAPPING, -1, 0);
  if (*start == MAP_FAILED) return sim_fail(cudaErrorMemoryAllocation);
  Block *block = malloc(sizeof *block);
  pthread_mutex_lock(&lock);
  *block = (Block){*start, size, device, blocks};
  blocks = block;
  pthread_mutex_unlock(&lock);
  return cudaSuccess;
}

cudaError_t cudaMalloc(void **start, size_t size) { return allocate(start, size, sim_current_device()); }
cudaError_t cudaHostAlloc(void **start, size_t size, unsigned flags) { return allocate(start, size, PINNED); }
cudaError_t cudaMallocManaged(void **start, size_t size, unsigned flags) { return allocate(start, size, PINNED); }

cudaError_t cudaFree(void *start) {
  pthread_mutex_lock(&lock);
  Block **link = &blocks;
  while (*link && (*link)->start != start) link = &(*link)->next;
  Block *block = *link;
  if (block) *link = block->next;
  pthread_mutex_unlock(&lock);
  if (block) {
    munmap(start, block->size ?: 1);
    if (block->device != PINNED) release(block->device, block->size);
    free(block);
  }
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void *start) { return cudaFree(start); }

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
  REQUIRE_WORKING_CUDA();
  *free = free_bytes(sim_current_device());
  *total = sim_total_bytes();
  return cudaSuccess;
}

/* FSDP's offload stops learning if pinned memory is not reported as such. */
cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
  *attributes = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
  pthread_mutex_lock(&lock);
  for (Block *block = blocks; block; block = block->next)
    if (block->device == PINNED && block->start <= (char *)pointer && (char *)pointer < block->start + block->size)
      attributes->type = cudaMemoryTypeHost;
  pthread_mutex_unlock(&lock);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void *target, const void *source, size_t size, enum cudaMemcpyKind kind) {
  REQUIRE_WORKING_CUDA();
  memmove(target, source, size);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return cudaMemcpy(target, source, size, kind);
}

cudaError_t cudaMemcpyPeerAsync(void *target, int target_device, const void *source, int source_device, size_t size,
                                cudaStream_t stream) {
  if (!sim_is("SIM_PEERS", "broken")) return cudaMemcpy(target, source, size, cudaMemcpyDeviceToDevice);
  memset(target, 0x5a, size);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *target, int value, size_t size, cudaStream_t stream) {
  REQUIRE_WORKING_CUDA();
  memset(target, value, size);
  return cudaSuccess;
}

/* The calls behind torch's expandable segments: it reserves addresses, and maps physical pieces into them. */

CUresult cuMemGetAllocationGranularity(size_t *size, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags flags) {
  *size = GRANULARITY;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *start, size_t size, size_t alignment, CUdeviceptr wanted,
                             unsigned long long flags) {
  if (!sim_number("SIM_VIRTUAL_MEMORY")) return CUDA_ERROR_NOT_SUPPORTED;
  void *reserved = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  *start = (CUdeviceptr)reserved;
  return reserved == MAP_FAILED ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t size) {
  munmap((void *)start, size);
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *properties,
                     unsigned long long flags) {
  if (sim_status()) return (CUresult)sim_status();
  if (!claim(properties->location.id, size)) return CUDA_ERROR_OUT_OF_MEMORY;
  Block *piece = malloc(sizeof *piece);
  *piece = (Block){.size = size, .device = properties->location.id};
  *handle = (CUmemGenericAllocationHandle)piece;
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  Block *piece = (Block *)handle;
  release(piece->device, piece->size);
  free(piece);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr start, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
  void *mapped = mmap((void *)start, size, PROT_READ | PROT_WRITE, MAPPING | MAP_FIXED, -1, 0);
  return mapped == MAP_FAILED ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t size) {
  mmap((void *)start, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr start, size_t size, const CUmemAccessDesc *access, size_t count) {
  return CUDA_SUCCESS;
}
