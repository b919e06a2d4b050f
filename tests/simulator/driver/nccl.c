/* NCCL over shared memory. Ranks that disagree on a collective abort, where the real one hangs or corrupts. */
#include <fcntl.h>
#include <nccl.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "driver.h"

#define SLOT_BYTES (4 * MIB)
#define SPINNING_AFTER_SECONDS 2

typedef struct {
  char function[24];
  size_t count;
  ncclDataType_t type;
} Call;

typedef struct {
  atomic_long arrivals;
  char gpus[MOST_GPUS][64];
  Call calls[MOST_GPUS];
  char slots[MOST_GPUS][SLOT_BYTES];
} Shared;

struct ncclComm {
  Shared *shared;
  int ranks, rank, device;
  long awaited;
};

static char last_warning[256];

static ncclResult_t warn(ncclResult_t result, const char *format, const char *detail) {
  snprintf(last_warning, sizeof last_warning, format, detail);
  if (getenv("NCCL_DEBUG")) fprintf(stderr, "simulated:%d [0] NCCL WARN %s\n", getpid(), last_warning);
  return result;
}

/* A real rank spins from the start. Here, short waits leave the core to the ranks that are being waited for. */
static void barrier(ncclComm_t comm) {
  time_t began = time(NULL);
  comm->awaited += comm->ranks;
  comm->shared->arrivals++;
  while (comm->shared->arrivals < comm->awaited) {
    if (time(NULL) - began <= SPINNING_AFTER_SECONDS) usleep(100);
    else sched_yield();
  }
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  static atomic_int made;
  *id = (ncclUniqueId){0};
  snprintf(id->internal, sizeof id->internal, "nccl-%d-%d", getpid(), made++);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *made, int ranks, ncclUniqueId id, int rank) {
  char path[STATE_PATH_SIZE];
  snprintf(path, sizeof path, "%s/%s", sim_text("SIM_STATE"), id.internal);
  int file = open(path, O_RDWR | O_CREAT, 0600);
  if (file < 0 || ftruncate(file, sizeof(Shared)) != 0) return warn(ncclSystemError, "cannot create %s", id.internal);
  Shared *shared = mmap(NULL, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  ncclComm_t comm = *made = malloc(sizeof *comm);
  *comm = (struct ncclComm){.shared = shared, .ranks = ranks, .rank = rank, .device = sim_current_device()};
  /* The nodes of the test cluster share this host, but each stands for a machine with GPUs of its own. */
  snprintf(shared->gpus[rank], sizeof shared->gpus[rank], "%s %d", sim_text("SLURMD_NODENAME"), sim_gpu_of(comm->device));
  sim_launch("ncclCommInitRank", comm->device);
  barrier(comm);
  unlink(path);
  for (int other = 0; other < ranks; other++)
    if (other != rank && strcmp(shared->gpus[other], shared->gpus[rank]) == 0)
      return warn(ncclInvalidUsage, "Duplicate GPU detected : %s", "two ranks are on one CUDA device");
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *made, int ranks, ncclUniqueId id, int rank, ncclConfig_t *config) {
  return ncclCommInitRank(made, ranks, id, rank);
}

static ncclResult_t begin(ncclComm_t comm, const char *function, size_t count, ncclDataType_t type) {
  cudaError_t error = sim_launch(function, comm->device);
  if (error) {
    const char *text;
    cuGetErrorString((CUresult)cudaGetLastError(), &text);
    return warn(ncclUnhandledCudaError, "Cuda failure '%s'", text);
  }
  while (sim_is("SIM_PEERS", "broken") && !sim_is("NCCL_P2P_DISABLE", "1")) sched_yield();
  Call *calls = comm->shared->calls, *own = &calls[comm->rank];
  *own = (Call){.count = count, .type = type};
  snprintf(own->function, sizeof own->function, "%s", function);
  barrier(comm);
  for (Call *other = calls; other < calls + comm->ranks; other++) {
    if (strcmp(other->function, function) != 0 || other->count != count || other->type != type) {
      fprintf(stderr, "Fatal: ranks disagree: %s of %zu against %s of %zu\n", function, count, other->function,
              other->count);
      abort();
    }
  }
  barrier(comm);
  return ncclSuccess;
}

static size_t width_of(ncclDataType_t type) {
  switch (type) {
    case ncclFloat16: case ncclBfloat16: return 2;
    case ncclInt32: case ncclUint32: case ncclFloat32: return 4;
    case ncclInt64: case ncclUint64: case ncclFloat64: return 8;
    default: return 1;
  }
}

static double load(const void *values, size_t at, ncclDataType_t type) {
  switch (type) {
    case ncclInt8: return ((int8_t *)values)[at];
    case ncclUint8: return ((uint8_t *)values)[at];
    case ncclInt32: return ((int32_t *)values)[at];
    case ncclInt64: return ((int64_t *)values)[at];
    case ncclFloat16: return ((_Float16 *)values)[at];
    case ncclFloat32: return ((float *)values)[at];
    case ncclFloat64: return ((double *)values)[at];
    case ncclBfloat16: return (union { uint32_t bits; float value; }){(uint32_t)((uint16_t *)values)[at] << 16}.value;
    default: abort();
  }
}

static void store(void *values, size_t at, ncclDataType_t type, double value) {
  switch (type) {
    case ncclInt8: case ncclUint8: ((int8_t *)values)[at] = value; break;
    case ncclInt32: ((int32_t *)values)[at] = value; break;
    case ncclInt64: ((int64_t *)values)[at] = value; break;
    case ncclFloat16: ((_Float16 *)values)[at] = value; break;
    case ncclFloat32: ((float *)values)[at] = value; break;
    case ncclFloat64: ((double *)values)[at] = value; break;
    case ncclBfloat16: {
      uint32_t bits = (union { float value; uint32_t bits; }){value}.bits;
      ((uint16_t *)values)[at] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16; /* to the nearest, ties to even */
      break;
    }
    default: abort();
  }
}

static double combine(double left, double right, ncclRedOp_t operation) {
  switch (operation) {
    case ncclProd: return left * right;
    case ncclMax: return left > right ? left : right;
    case ncclMin: return left < right ? left : right;
    default: return left + right;
  }
}

/* As on a ring, each rank begins the sum of one part, so an element's rounding depends on its place in the buffer.
   A rank whose `target` is NULL only contributes. */
static void reduce(ncclComm_t comm, const char *source, char *target, size_t count, ncclDataType_t type,
                   ncclRedOp_t operation) {
  size_t width = width_of(type), most = SLOT_BYTES / width;
  for (size_t start = 0; start < count; start += most) {
    size_t size = count - start < most ? count - start : most;
    memcpy(comm->shared->slots[comm->rank], source + start * width, size * width);
    barrier(comm);
    for (size_t at = 0; target && at < size; at++) {
      int first = (start + at) * comm->ranks / count;
      double value = load(comm->shared->slots[first], at, type);
      for (int step = 1; step < comm->ranks; step++) {
        double next = load(comm->shared->slots[(first + step) % comm->ranks], at, type);
        store(target, start + at, type, combine(value, next, operation));
        value = load(target, start + at, type);
      }
      store(target, start + at, type, operation == ncclAvg ? value / comm->ranks : value);
    }
    barrier(comm);
  }
}

static void broadcast(ncclComm_t comm, const char *source, char *target, size_t bytes, int root) {
  for (size_t start = 0; start < bytes; start += SLOT_BYTES) {
    size_t size = bytes - start < SLOT_BYTES ? bytes - start : SLOT_BYTES;
    if (comm->rank == root) memcpy(comm->shared->slots[0], source + start, size);
    barrier(comm);
    memcpy(target + start, comm->shared->slots[0], size);
    barrier(comm);
  }
}

ncclResult_t ncclAllReduce(const void *source, void *target, size_t count, ncclDataType_t type, ncclRedOp_t operation,
                           ncclComm_t comm, cudaStream_t stream) {
  ncclResult_t result = begin(comm, __func__, count, type);
  if (!result) reduce(comm, source, target, count, type, operation);
  return result;
}

ncclResult_t ncclReduceScatter(const void *source, void *target, size_t count, ncclDataType_t type,
                               ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream) {
  ncclResult_t result = begin(comm, __func__, count, type);
  for (int rank = 0; !result && rank < comm->ranks; rank++)
    reduce(comm, source + rank * count * width_of(type), rank == comm->rank ? target : NULL, count, type, operation);
  return result;
}

ncclResult_t ncclAllGather(const void *source, void *target, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  ncclResult_t result = begin(comm, __func__, count, type);
  size_t bytes = count * width_of(type);
  for (int rank = 0; !result && rank < comm->ranks; rank++) broadcast(comm, source, target + rank * bytes, bytes, rank);
  return result;
}

ncclResult_t ncclAlltoAll(const void *source, void *target, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
  ncclResult_t result = begin(comm, __func__, count, type);
  size_t bytes = count * width_of(type);
  for (int to = 0; !result && to < comm->ranks; to++) {
    for (size_t start = 0; start < bytes; start += SLOT_BYTES) {
      size_t size = bytes - start < SLOT_BYTES ? bytes - start : SLOT_BYTES;
      memcpy(comm->shared->slots[comm->rank], source + to * bytes + start, size);
      barrier(comm);
      for (int from = 0; to == comm->rank && from < comm->ranks; from++)
        memcpy(target + from * bytes + start, comm->shared->slots[from], size);
      barrier(comm);
    }
  }
  return result;
}

ncclResult_t ncclBroadcast(const void *source, void *target, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  ncclResult_t result = begin(comm, __func__, count, type);
  if (!result) broadcast(comm, source, target, count * width_of(type), root);
  return result;
}

ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error) { return *error = ncclSuccess; }

ncclResult_t ncclCommCount(const ncclComm_t comm, int *ranks) {
  *ranks = comm->ranks;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int *rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

const char *ncclGetLastError(ncclComm_t comm) { return last_warning; }
ncclResult_t ncclGroupStart(void) { return ncclSuccess; }
ncclResult_t ncclGroupEnd(void) { return ncclSuccess; }
ncclResult_t ncclCommFinalize(ncclComm_t comm) { return ncclSuccess; }
ncclResult_t ncclCommDestroy(ncclComm_t comm) { return ncclSuccess; }
ncclResult_t ncclCommAbort(ncclComm_t comm) { return ncclSuccess; }
