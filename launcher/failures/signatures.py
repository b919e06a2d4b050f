"""What libraries, launchers and the kernel print when training fails. The first signature that matches names a line."""

import re
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property


class Weight(IntEnum):
    """How much a line says about the cause. Among the ranks of one failure, the greatest weight decides."""

    ECHO = 1
    """How a death looks from outside: an exit status, a launcher's summary."""
    FOLLOWS = 2
    """Usually follows a failure elsewhere: a time-out, a reset connection."""
    VAGUE = 3
    """A real error whose wording hides the cause, which another line may give."""
    ROOT = 4


ECHO, FOLLOWS, VAGUE, ROOT = Weight


@dataclass(frozen=True)
class Signature:
    cause: str
    weight: Weight
    patterns: list[str]
    hides: tuple[str, ...] = ()
    """Causes that can lie behind this message: a later line that names one of them decides."""
    fix: str = ""
    """Where there is a better one than the cause's own."""
    blames_device: bool = False
    """The rank that reports it has shown that its own device is at fault."""

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(self.patterns))


WINDOWS_STATUSES = {
    0xC0000005: ("crash", "access violation"),
    0xC0000006: ("crash", "in-page error"),
    0xC0000017: ("host_out_of_memory", "no memory"),
    0xC000001D: ("crash", "illegal instruction"),
    0xC00000FD: ("crash", "stack overflow"),
    0xC000012D: ("host_out_of_memory", "commitment limit"),
    0xC0000135: ("crash", "DLL not found"),
    0xC0000374: ("crash", "heap corruption"),
    0xC0000409: ("crash", "fatal error in a library"),
}


def _windows(cause: str) -> str:
    """Matches the cause's statuses in hex, unsigned as Python shows them, and signed as cmd.exe does."""
    codes = [code for code, (its_cause, _) in WINDOWS_STATUSES.items() if its_cause == cause]
    spellings = "|".join(f"0x{code:x}|{code}|{code - 2**32}" for code in codes)
    return rf"(?i:(exit|code|status|exception|errorlevel).{{0,40}}?(?<![\w.])({spellings})\b)"


def _numbered(windows: str, posix: str = "") -> str:
    """Matches these system errors by their numbers: the words after them are in the user's language."""
    return rf"\[WinError ({windows})\]" + (rf"|\[Errno ({posix})\]|\(os error ({posix})\)" if posix else "")


# "DLL load failed" gives Windows' words for error 1455 without its number.
PAGING_FILE = (
    "The paging file is too small|页面文件太小|分頁檔太小|ページング ファイルが小さすぎる|페이징 파일이 너무 작|"
    "Auslagerungsdatei ist zu klein|fichier de pagination est insuffisant|archivo de paginación es demasiado|"
    "arquivo de paginação é muito pequeno|Файл подкачки слишком мал"
)
TORCH_SYMBOL = r"undefined symbol: (_ZN?K?\d(c10|at|torch)|_*(nccl|cuda|cublas|nvJitLink))"
UNCAUGHT = r"libc\+\+abi(\.dylib)?: terminat|terminate called (after throwing|without an active|recursively)"
EXIT = r"(?i:exit ?code|exit status|return ?code|exited with( code| status)?)\s*[:=]?\s*"
BEHIND_CUDA = ("index_out_of_range", "out_of_memory", "gpu_lost", "kernel_mismatch", "driver_mismatch", "nonfinite")

SHARED_MEMORY_FIX = "enlarge /dev/shm (docker's --shm-size=8g or --ipc=host), or use fewer data loader workers"
SHARED_MEMORY_FRAME = re.compile(r"multiprocessing[/\\](synchronize|shared_memory|heap)\.py|SemLock|_share_fd_cpu_")
"""In a traceback that ends in these, the device without space is /dev/shm."""

# fmt: off
SIGNATURES = [
    Signature("nondeterministic", ROOT, [r"Error: .{0,200}does not have a deterministic implementation"]),
    Signature("silent_corruption", ROOT, [r"^[\w.]*\bSilentCorruptionError: "]),
    Signature("silent_corruption", ROOT, [r"^[\w.]*\bFaultyDeviceError: "], blames_device=True),
    Signature("diverged", ROOT, [r"^error: diverged in step \d+"]),
    # The user's reward failed. Whatever it quotes, the run's own files and devices are fine.
    Signature("unknown", VAGUE, [r"^[\w.]*\bRewardError\b"]),
    Signature("host_out_of_memory", ROOT, [
        r"insufficient shared memory", r"out of shared memory", r"unable to (write to|mmap .{0,40}from) file </torch_",
        r"(Error while|failed to) (creating|extend) (shared memory segment )?/dev/shm",
        r"No space left on device.{0,20}/dev/shm", r"unable to allocate shared memory", r"killed by signal: Bus error",
        r"(/dev/shm|\bshm|[Ss]hared[ _-]?[Mm]em|'/psm_|</torch_|\bsem_open).{0,200}No space left on device",
        r"No space left on device.{0,20}('/psm_|[Ss]hared memory)", r"NCCL WARN Call to posix_fallocate failed",
        r"Error while creating shared memory segment", r"Not enough space in /dev/shm",
        r"not enough space for a shared-memory backing",
    ], fix=SHARED_MEMORY_FIX),
    Signature("host_out_of_memory", ROOT, [
        r"DefaultCPUAllocator: (can't allocate|not enough) memory", r"(?<![A-Za-z])(Array|Arrow)?MemoryError(:|$)",
        r"Cannot allocate memory", r"std::bad_alloc", PAGING_FILE, r"\bOOMKilled\b(?!\W+false)",
        r"Detected [1-9]\d* oom[-_]kill event", r"invoked oom-killer", r"oom-kill:constraint", r"by the OOM killer",
        r"[Oo]ut of memory: Kill(ed)? process", r"task \d+: Out Of Memory", r"(?<!\w)OUT_OF_ME(MORY\b|\+)",
        r"Exceeded (job|step) memory limit", r"memory allocation of \d+ bytes failed",
        r"killed due to the node running low on memory", _windows("host_out_of_memory"),
        _numbered("8|14|1450|1455", "12"), r"(os error |error code: <)(1450|1455)\b",
    ]),
    Signature("out_of_memory", ROOT, [
        r"(CUDA|HIP|XPU|MPS backend|(CUDA|HIP)( driver| runtime)? error:) out of memory", r"OutOfMemoryError",
        r"(CUBLAS|CUDNN|CUSOLVER|CUSPARSE|HIPBLAS)_STATUS_ALLOC_FAILED", r"CUDA_ERROR_OUT_OF_MEMORY",
        r"(?i:cuda failure) (\d+ )?'out of memory'", r"Failed to CUDA (calloc|malloc)", r"Error out of memory at line",
        r"(cuda|hip)Error(MemoryAllocation|OutOfMemory)", r"Invalid buffer size: [\d.]+ Gi?B",
        r"Error 2: out of memory", r"Some modules are dispatched on the CPU or the disk",
        r"No executable batch size found", r"cuda runtime error \(2\)", r"Triton Error \[CUDA\]: out of memory",
        r"NVML_SUCCESS == r INTERNAL ASSERT FAILED",  # On MIG and Jetson, describing the failed allocation fails too.
        r"Command buffer execution failed: Insufficient Memory", r"CommandBufferCallbackErrorOutOfMemory",
    ]),
    Signature("out_of_memory", ROOT, [
        r"No available memory for the cache blocks", r"larger than the available KV cache memory",
        r"larger than the maximum number of tokens that can be stored in KV cache",
    ], fix="vLLM has too little memory for its cache: raise its gpu_memory_utilization, or lower its max_model_len"),
    Signature("out_of_memory", ROOT, [r"is less than desired GPU memory utilization"],
        fix="vLLM asks for more memory than is free: lower its gpu_memory_utilization, or give it a GPU of its own"),
    Signature("nonfinite", ROOT, [
        r"NonFiniteError", r"probability tensor contains either", r"returned nan values in its \d+th output",
        r"for gradients from .{0,20} is non-finite", r"loss scale already at minimum", r"Minimum loss scale reached",
        r"(Error|Exception): .{0,60}\b(?i:loss (is|became|was) (nan|inf)|(nan|inf|non-finite) (in )?(loss|gradient))",
        r"(?i:\bloss is (nan|inf), stopping)", r"Assertion `input\[0\] != 0` failed",
    ]),
    Signature("index_out_of_range", ROOT, [
        r"Assertion `srcIndex < srcSelectDimSize", r"srcIndex < srcSelectDimSize.{0,3} failed",
        r"index out of range in self", r"Assertion .{0,200}(index out of bounds|t < n_classes)",
        r"IndexError: Target -?\d+ is out of bounds", r"index -?\d+ is out of bounds for dimension \d+ with size",
        r"Error: INDICES element is out of DATA bounds",
    ]),
    # Sampling from NaN probabilities asserts on the device as well.
    Signature("index_out_of_range", ROOT, [r"device-side assert triggered"], hides=("index_out_of_range", "nonfinite")),
    Signature("gpu_lost", ROOT, [
        r"uncorrectable (ECC|NVLink) error (encountered|detected)", r"fallen off the bus", r"GPU is lost",
        r"CUDA error: uncorrectable", r"CUDA_ERROR_(ECC|NVLINK)_UNCORRECTABLE", r"GPU requires reset",
        r"Xid \(.{0,30}\): (48|64|74|79|94|95|119|120)\b", r"Unable to determine the device handle for GPU",
        r"Invalid access of peer GPU memory over nvlink",
    ]),
    Signature("kernel_mismatch", ROOT, [
        r"no kernel image is available", r"device kernel image is invalid", r"invalid device function",
        r"PTX was compiled with an unsupported toolchain", r"PTX JIT compilation failed", r"Unsupported \.version \d",
        r"CUDA_ERROR_(NO_BINARY_FOR_GPU|INVALID_IMAGE|INVALID_PTX|UNSUPPORTED_PTX_VERSION)", r"hipErrorNoBinaryForGpu",
        r"CU(BLAS|DNN)_STATUS_ARCH_MISMATCH", r"Torch not compiled with CUDA enabled", r"CUDA Setup failed despite GPU",
        r"FlashAttention only supports Ampere", r"Error named symbol not found", r"error: named symbol not found",
        r"(Error: .*|symbol lookup error: .*|^\S+\.so[.\d]*: )" + TORCH_SYMBOL,
        r"Error: lib(cudart|cublas|cudnn|cusparse|nccl|nvrtc)[\w.]*: cannot open shared object",
        r"detected CUDA version .{0,20} mismatches", r"were compiled with different CUDA (major )?versions",
        r"Error: .{0,40}CUDA binary (not )?found", r"CUDA VERSION MISMATCH", r"cuDNN version incompatibility",
        r"CUDA SETUP ERROR: Missing dependency", r"Error: .{0,80}not available in CPU-only version of bitsandbytes",
    ]),
    Signature("kernel_mismatch", ROOT, [
        r"Installed CUDA version \S+ does not match the version torch was compiled with", r"CUDAMismatchException",
        r"Cuda extensions are being compiled with a version of Cuda that does not match",
        r"nvcc fatal +: Unsupported gpu architecture",
    ], fix="install the CUDA toolkit that torch was built with (torch.version.cuda), and point CUDA_HOME at it"),
    Signature("kernel_mismatch", ROOT, [
        r"Failed to find C compiler", r"fatal error: Python\.h: No such file",
    ], fix="install gcc and Python's headers for Triton; or do without it: TORCH_DISABLE_NATIVE_JIT=1, no compiling"),
    Signature("driver_mismatch", ROOT, [
        r"driver version is insufficient", r"NVIDIA driver on your system is too old", r"Found no NVIDIA driver",
        r"Driver/library version mismatch", r"unsupported display driver / cuda driver combination",
        r"forward compatibility was attempted on non supported HW", r"couldn't communicate with the NVIDIA driver",
        r"CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", r"Error: libcuda\.so[.\d]*: cannot open", r"NVRM: API mismatch",
        r"No CUDA GPUs are available", r"no CUDA-capable device is detected", r"CUDA driver initialization failed",
        r"CUDA_ERROR_(INSUFFICIENT_DRIVER|COMPAT_NOT_SUPPORTED_ON_DEVICE)", r"cudaErrorInsufficientDriver",
        r"unsatisfied condition: (cuda|driver) ?>=", r"This container was built for NVIDIA Driver Release",
        r"API call is not supported in the installed CUDA driver", r"does not match DSO version",
    ]),
    Signature("driver_mismatch", ROOT, [r"(Error 802|CUDA error): system not yet initialized"],
        fix="start nvidia-fabricmanager, in the same version as the driver"),
    Signature("device_mismatch", ROOT, [r"(?i:cuda failure) (\d+ )?'invalid device ordinal'"],
        fix="NCCL needs every rank to see all of its node's GPUs: under SLURM, give srun --gpu-bind=none"),
    Signature("device_mismatch", ROOT, [
        r"Expected all tensors to be on the same device", r"Duplicate GPU detected", r"invalid device ordinal",
        r"Placeholder storage has not been allocated on MPS", r"indices should be either on cpu or on the same device",
        r"Input type \(torch\.(cuda\.)?(?P<kind>\w+)\) and weight type \(torch\.(cuda\.)?(?P=kind)\)",
        r"Error: .{0,80}is (not )?on (the expected )?(device|cpu|CPU)\b.{0,40}expected",
        r"Error: .{0,60}on the same device", r"must have its parameters and buffers on device",
        r"Expected object of (device type|backend) \w+ but got",
        r"can't train a model that has been loaded (with `device_map|in .{0,30}precision (on|with CPU))",
    ]),
    Signature("precision", ROOT, [
        r"Attempting to unscale FP16 gradients", r"Your setup doesn't support bf16", r"does not support bfloat16",
        r"(?i:bfloat16 is (only|not) supported on)", r"(bf16|fp16) mixed precision (requires|is not supported)",
        r"requires \.target sm_80", r"not implemented for '(Half|BFloat16)'",
        r"expected scalar type (Half|Float|BFloat16) but found (Half|B?Float)",
        r"(must|to) have the same dtype, but got", r"Found dtype (Half|B?Float\w*) but expected",
        r"only support fp16 and bf16", r"Input type \(.{1,40}\) and (weight|bias) type \(.{1,40}\) should be the same",
        r"type at::Half without overflow", r"Must flatten tensors with uniform dtype",
        r"FSDP expects uniform original parameter dtype",
    ]),
    Signature("disk_full", ROOT, [
        r"No space left on device", r"(?i:disk quota exceeded)", r"File too large", r"not enough space on the disk",
        r"Not enough (free )?disk space", _numbered("39|112|1295", "27|28|122"), r"(?<!Host is down )\(os error 112\)",
        r"kind: (StorageFull|(Filesystem)?QuotaExceeded)",
    ]),
    # All that torch.save says about a full disk.
    Signature("disk_full", VAGUE, [
        r"PytorchStreamWriter failed writing", r"inline_container.{0,30}unexpected pos \d+ vs",
    ], hides=("disk_full", "access")),
    Signature("access", ROOT, [
        r"Permission denied", r"(GatedRepo|(Repository|Revision|LocalToken|Dataset)NotFound|Permission)Error",
        r"\b40[13] (Client Error|Forbidden|Unauthorized)", r"access (a )?gated repo",
        r"Invalid (user token|credentials)", r"is not a local folder and is not a valid model identifier",
        r"Read-only file system", r"Access is denied", r"Access to model \S+ is restricted",
        r"does not appear to have a file named", r"Error: .{0,20}(?i:api.key not)", r"HFValidationError: Repo id must",
        _numbered("5|19|1314", "13|30"),
    ]),
    Signature("cuda_fault", VAGUE, [r"is/are busy or unavailable", r"devices are busy or unavailable"], BEHIND_CUDA,
        "see `nvidia-smi` for who holds the GPU, and choose a free one with CUDA_VISIBLE_DEVICES"),
    Signature("cuda_fault", VAGUE, [
        r"unspecified launch failure", r"illegal memory access", r"the launch timed out", r"CUDA unknown error",
        r"(CUDA|HIP)( driver)? error: \w", r"Triton Error \[CUDA\]", r"(?i:cuda failure) (\d+ )?'", r"cuDNN error: ",
        r"(CUBLAS|CUDNN|CUSPARSE|CUSOLVER)_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR|NOT_INITIALIZED|MAPPING_ERROR)",
        r"CUDA_ERROR_(LAUNCH_FAILED|ILLEGAL_\w+)", r"Xid \(.{0,30}\): (13|31|43)\b", r"cublasLt ran into an error",
        r"Memory access fault by GPU", r"cuda runtime error \(\d+\)",
        r"Error [a-z ]{5,60} at line \d+ in file \S+csrc",
    ], BEHIND_CUDA),
    Signature("hang", VAGUE, [
        r"[Nn]o progress for \d+", r"^Timeout \(\d+:\d\d:\d\d[.\d]*\)!", r"blocked for more than \d+ seconds",
        r"DataLoader timed out after", r"soft lockup - CPU",
    ]),
    Signature("communication", FOLLOWS, [
        r"Watchdog caught collective operation timeout", r"Timed out (waiting \d+ms|after \d+ seconds waiting)",
        r"watchdog got stuck", r"Rendezvous(Timeout|Connection|Closed|State)Error", r"DistStoreError",
        r"Socket Timeout", r"client socket has (timed out|failed to connect)", r"server socket has failed to listen",
        r"EADDRINUSE", r"Timed out initializing process group", r"failed to pass monitoredBarrier",
        r"wait timeout after \d+ms", _numbered("10048"),
        r"(detected by watchdog|Timeout) at (NCCL )?work", r"Some NCCL operations have failed or timed out",
        r"dump signal (due to a collective timeout|from another rank)", r"timed out in blocking wait",
        r"Heartbeat monitor timed out", r"NCCL monitor thread timeout", r"Application timeout caused pair closure",
        r"Detected mismatch between collectives on ranks",
    ]),
    Signature("network", VAGUE, [
        r"Max retries exceeded", r"HTTPS?ConnectionPool\(", r"Temporary failure in name resolution",
        r"(requests|urllib3?|httpx|httpcore|aiohttp)\.[\w.]*(Timeout|(Connect|Protocol|Read|SSL|Proxy|Chunked)\w*Error)",
        r"\b(429|5\d\d) (Client|Server) Error", r"(Server|Client) error '(429|5\d\d) ",
        r"[Cc]ouldn't (connect to|reach) '", r"LocalEntryNotFoundError", r"OfflineModeIsEnabled", r"\bCommError\b",
        r"CERTIFICATE_VERIFY_FAILED", r"gaierror: ", r"URLError: ", r"IncompleteRead\(", r"CAS service error",
        r"RemoteDisconnected", r"\bConnectionError: ",
        r"(Connect|Read)Timeout(Error)?: ", r"EndpointConnectionError", r"Run initialization has timed out",
        r"^(TimeoutError|socket\.timeout): (\[Errno (60|110)\]|timed out|The read operation|_ssl)", r"APITimeoutError",
        _numbered("1005[134]|1006[015]", "1100[1-4]"),
    ], hides=("access", "disk_full")),
    # A peer that vanished may have been killed, which only its launcher reports.
    Signature("communication", FOLLOWS, [
        r"NCCL (error|communicator was aborted)", r"nccl(System|Internal|Remote|UnhandledCuda)Error", r"gloo/transport",
        r"Connection (reset|closed) by (remote )?peer", r"Dist(Backend|Network)Error", r"Gloo connectFullMesh failed",
        r"remote process exited or there was a network error", r"gloo::(IoException|EnforceNotMet)",
        r"Error while attaching to shared memory segment",
    ], hides=("crash",)),
    Signature("crash", VAGUE, [r"CANCELLED AT \S+ DUE TO (TIME LIMIT|PREEMPTION|NODE FAILURE)"],
        fix="SLURM ended the job: continue from a checkpoint; `ftlaunch submit` saves and requeues by itself"),
    Signature("crash", VAGUE, [
        r"^Killed(: 9)?$", r"\d+ Killed\b", r"(task \d+|signal): Killed", r"zsh: killed", r"(by|with|signal) SIGKILL\b",
        r"Signal 9 \(SIGKILL\)", r"<Signals\.SIGKILL", EXIT + r"(-9|137)\b", r"exited on signal 9\b",
    ], hides=("host_out_of_memory",),
        fix="something sent SIGKILL: look for the OOM killer in `dmesg` or `sacct`, and for the scheduler's limits"),
    Signature("crash", VAGUE, [
        r"Segmentation fault", r"Bus error", r"Illegal instruction", r"Floating point exception", _windows("crash"),
        r"(by|with|signal) SIG(SEGV|BUS|ILL|FPE)\b", r"Signal(s\.| \d+ \()SIG(SEGV|BUS|ILL|FPE)",
        r"Windows fatal exception", EXIT + r"(-(4|7|8|11)|13[2569])\b", r"double free or corruption",
        r"zsh: (segmentation fault|bus error|illegal hardware instruction|floating point exception|trace trap)",
        # What native code says just before it aborts.
        r"\b(free|malloc|realloc|munmap_chunk|malloc_consolidate)\(\): (invalid|corrupted|unaligned|double free)",
        r"corrupted (size vs\. prev_size|double-linked list)", r"malloc: \*\*\* error for object", r"LLVM ERROR: ",
        r"\*\*\* (stack smashing|buffer overflow) detected", r"OMP: Error #\d+", r"fatal runtime error: ",
        r"Assertion `.{1,300}' failed", r"Assertion failed: .{1,300}, (function|file) ", r": failed assertion [`']",
        r"^F(\d{4})? .{0,200}\] Check failed: ", r"GGML_ASSERT[:(]",
    ], hides=("host_out_of_memory", "gpu_lost")),
    # An uncaught C++ exception with words that no signature above knows. They say more than the abort around them.
    Signature("crash", FOLLOWS, [r"^what\(\): ", r"uncaught exception of type \S+: "]),
    Signature("crash", ECHO, [
        UNCAUGHT, r"Fatal Python error", r"\(core dumped\)", r"^(Aborted|Terminated)(: \d+)?$", r"Abort trap: 6",
        r"line \d+: +\d+ (Aborted|Terminated)", r"zsh: (abort|IOT instruction)", r"Signal: Aborted",
        r"exited on signal \d", r"SIGABRT received", r"Signals\.SIGABRT",
        r"MPI_ABORT was invoked", r"program aborting due to",
        r"requested the Runtime to terminate it", r"abort\(\) has been called",
        r"task \d+: (Aborted|Terminated)", r"Signal \d+ \(SIG\w+\) received", r"SignalException",
        r"(killed by|with signal) SIG\w+", r"\*\*\* .* CANCELLED AT", EXIT + r"(-\d+|134|143)\b",
        r"DataLoader worker .{0,40}exited unexpectedly",
    ]),
    Signature("unknown", ECHO, [
        r"ChildFailedError", r"CalledProcessError: .{0,2000}(torchrun|python|accelerate|deepspeed)",
        r"Process(Raised|Exited)Exception", r"\(exitcode: [1-9]", r"^exitcode\s*: [1-9]",
        r"Exited with exit code [1-9]", r"exits with return code = [1-9]", r"finished with exit code [1-9]",
    ], fix="a process failed, but its own error is not in this log: look in the other ranks' output"),
]
# fmt: on


def find_signature(text: str) -> tuple[Signature, re.Match[str]] | None:
    """Returns the first signature that matches a line, with its match."""
    return next(((each, match) for each in SIGNATURES if (match := each.pattern.search(text))), None)
