import gzip
import io
import json
import random
import re
import subprocess
import sys
import textwrap
import tracemalloc

import pytest

from ftlaunch.cli import main
from ftlaunch.config.drill import MESSAGES
from ftlaunch.failures import diagnosis, log_files
from ftlaunch.failures.causes import CAUSES
from ftlaunch.failures.diagnosis import diagnose_exception, diagnose_exit, diagnose_lines, diagnose_log
from ftlaunch.failures.log_files import read_log
from ftlaunch.failures.log_lines import parse_line
from ftlaunch.failures.signatures import SIGNATURES, Weight, find_signature

STEP = "{'loss': 1.25, 'grad_norm': 0.8, 'learning_rate': 0.0002, 'epoch': 0.1}\n"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 MiB."
ASSERT = "Indexing.cu:1146: indexSelectLargeIndex: block: [1,0,0] Assertion `srcIndex < srcSelectDimSize` failed."
CUBLAS = "RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`"
PEER = "RuntimeError: [../third_party/gloo/gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:4"
TIMEOUT = "[E1012 ProcessGroupNCCL.cpp:607] [Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)"
NCCL = "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.hpp:275, unhandled cuda error"
SUMMARY = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError:\n  exitcode  : {} (pid: 7)\n"
CAUSED = "\nThe above exception was the direct cause of the following exception:\n\n"
OFFLINE = "requests.exceptions.ConnectionError: HTTPSConnectionPool(host='hub', port=443): Max retries exceeded"

LINES = {
    "nondeterministic": [
        "RuntimeError: _histc_cuda with floating point input does not have a deterministic implementation, but you set",
        "RewardError: the reward r.py:f raised RuntimeError: put_ does not have a deterministic implementation, but",
    ],
    "out_of_memory": [
        "libc++abi: terminating due to uncaught exception of type std::runtime_error: [METAL] Command buffer execution "
        "failed: Insufficient Memory",
        "ValueError: No available memory for the cache blocks.",
        "(EngineCore pid=9) ERROR 10-25 13:08:43 [core.py:708] ValueError: No available memory for the cache blocks.",
        "ValueError: Free memory on device (3.2/16 GiB) on startup is less than desired GPU memory utilization (0.9",
        'RuntimeError: NVML_SUCCESS == r INTERNAL ASSERT FAILED at "../c10/cuda/CUDACachingAllocator.cpp":830',
        "RuntimeError: Triton Error [CUDA]: out of memory",
        "RuntimeError: CUDA driver error: out of memory",
        OOM,
        "RuntimeError: MPS backend out of memory (MPS allocated: 17.9 GB)",
        "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "Error out of memory at line 380 in file /src/csrc/pythonInterface.cpp",
        "gpu3:11:12 [0] include/alloc.h:103 NCCL WARN Cuda failure 'out of memory'",
    ],
    "host_out_of_memory": [
        "n1:9:9 [6] misc/shmutils.cc:71 NCCL WARN Error: failed to extend /dev/shm/nccl-fjwOOB to 5967876 bytes",
        "n1:9:9 [3] misc/shmutils.cc:112 NCCL WARN Error while creating shared memory segment /dev/shm/nccl-KWfVyt",
        "RuntimeError: unable to allocate shared memory(shm) for file </torch_1_2_0>: No space left on device (28)",
        "slurmstepd: error: Detected 1 oom_kill event in StepId=12.0. Some of the step tasks have been OOM Killed.",
        "srun: error: node7: task 3: Out Of Memory",
        "[91.2] Memory cgroup out of memory: Killed process 412 (python) total-vm:9kB",
        "RuntimeError: DataLoader worker (pid 9) is killed by signal: Bus error. It is possible that workers are out",
        "RuntimeError: unable to write to file </torch_1_2_0>: No space left on device (28)",
        "OSError: [WinError 1455] The paging file is too small for this operation to complete.",
        "OSError: [WinError 1455] Il file di paging è troppo piccolo per essere completato.",
        "OSError: Växlingsfilen är för liten. (os error 1455)",
        "ImportError: DLL load failed while importing _flapack: 页面文件太小",
        "OSError: [Errno 12] Ne peut allouer de la mémoire",
        "MemoryError",
    ],
    "cuda_fault": [
        "Error invalid configuration argument at line 117 in file /src/bitsandbytes/csrc/ops.cu",
        "RuntimeError: CUDA error: unknown error",
        CUBLAS,
        "torch.AcceleratorError: CUDA error: an illegal memory access was encountered",
        "RuntimeError: cuDNN error: CUDNN_STATUS_EXECUTION_FAILED",
        "  what():  CUDA error: misaligned address",
    ],
    "gpu_lost": [
        "NVRM: Xid (PCI:0000:3b:00): 79, pid=1, GPU has fallen off the bus.",
        "RuntimeError: CUDA error: uncorrectable NVLink error detected during the execution",
    ],
    "communication": [
        PEER,
        TIMEOUT,
        NCCL,
        "torch.distributed.elastic.rendezvous.api.RendezvousTimeoutError",
        "NCCL WARN Error while attaching to shared memory segment /dev/shm/nccl-glnlGK (size 14156128)",
    ],
    "hang": ["Timeout (0:10:00)!", "RuntimeError: DataLoader timed out after 60 seconds"],
    "crash": [
        "Killed",
        "terminate called without an active exception",
        "terminate called after throwing an instance of 'std::system_error'",
        "libc++abi: terminating due to uncaught exception of type c10::Error: if this happens, report it",
        "run.sh: line 4:  4242 Abort trap: 6           python train.py",
        "zsh: abort      python train.py",
        "zsh: segmentation fault  python train.py",
        "[node1:03123] Signal: Aborted (6)",
        "*** SIGABRT received at time=1700000000 on cpu 3 ***",
        "LLVM ERROR: pthread_join failed: Invalid argument",
        "OMP: Error #15: Initializing libomp.dylib, but found libomp.dylib already initialized.",
        "python: Layout.cpp:84: void convert(): Assertion `isMma(layout)' failed.",
        "MPSNDArray.mm:788: failed assertion `[MPSNDArray initWithDevice:descriptor:] Error: too large'",
        "malloc(): corrupted top size",
        "step 3 loss 1.9terminate called without an active exception",
        "run.sh: line 4:  4242 Killed                  python train.py",
        "Segmentation fault (core dumped)",
        "Process finished with exit code -1073741819 (0xC0000005)",
        "subprocess.CalledProcessError: Command '['python']' returned non-zero exit status 3221225477.",
        "exit code 0xc0000409",
        "slurmstepd: error: *** JOB 7 ON node1 CANCELLED AT 2025-01-01T00:00:00 DUE TO TIME LIMIT ***",
    ],
    "network": [
        OFFLINE,
        "TimeoutError: [WinError 10060] Ein Verbindungsversuch ist fehlgeschlagen",
        "httpx.ReadTimeout: The read operation timed out",
        "huggingface_hub.errors.HfHubHTTPError: 503 Server Error: Service Unavailable for url",
        "wandb.errors.errors.CommError: Run initialization has timed out",
    ],
    "diverged": [
        "error: diverged in step 7: the loss has left its range for good, or nothing has a gradient; stopping"
    ],
    "silent_corruption": ["ftlaunch.failures.causes.SilentCorruptionError: the ranks' copies of lm_head.weight differ"],
    "nonfinite": [
        "{'loss': nan, 'grad_norm': nan, 'epoch': 0.2}",
        "{'loss': '0', 'grad_norm': 'nan', 'epoch': '0.2'}",
        "2025-01-01 10:00:00,123 INFO step 40 | loss: NaN",
        " 12%|#   | 12/100 [00:10<01:20,  1.1it/s, loss=inf]",
        "ftlaunch.generation.sampling.NonFiniteError: the loss is nan",
        "Exception: Current loss scale already at minimum - cannot decrease scale anymore. Exiting run.",
    ],
    "kernel_mismatch": [
        "RuntimeError: No compatible CUDA binary found at /bnb/libbitsandbytes_cuda132.so",
        "🚨 CUDA VERSION MISMATCH 🚨",
        "🚨 CUDA SETUP ERROR: Missing dependency: libnvJitLink.so.13 🚨",
        "RuntimeError: Method 'cquantize_blockwise_fp16_nf4' not available in CPU-only version of bitsandbytes.",
        r"Error no kernel image is available for execution on the device at line 167 in file D:\bnb\csrc\ops.cu",
        "Error named symbol not found at line 74 in file /src/csrc/ops.cu",
        "RuntimeError: Configured CUDA binary not found at /bnb/libbitsandbytes_cuda118.so",
        "RuntimeError: CUDA error: device kernel image is invalid",
        "RuntimeError: CUDA error: the provided PTX was compiled with an unsupported toolchain.",
        "ImportError: /lib/flash_attn_2_cuda.so: undefined symbol: _ZN3c104cuda9SetDeviceEi",
        "/env/fast_kernels.so: undefined symbol: _ZN3c104cuda9SetDeviceEi",
    ],
    "driver_mismatch": [
        "RuntimeError: The NVIDIA driver on your system is too old (found version 11040).",
        "Failed to initialize NVML: Driver/library version mismatch",
    ],
    "index_out_of_range": [
        "RuntimeError: INDICES element is out of DATA bounds, id=50257 axis_dim=50257",
        ASSERT,
        f"10:00 [WARN ] stderr - {ASSERT}",
        "IndexError: index out of range in self",
        'Assertion `ind >=0 && ind < ind_dim_size && "vectorized gather kernel index out of bounds"` failed.',
        'ScatterGatherKernel.cu:312: Assertion `idx_dim >= 0 && idx_dim < index_size && "index out of bounds"` failed.',
    ],
    "device_mismatch": [
        "RuntimeError: Expected all tensors to be on the same device, but got index is on cpu",
        "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000",
        "RuntimeError: Input type (torch.FloatTensor) and weight type (torch.cuda.FloatTensor) should be the same",
        "RuntimeError: CUDA error: invalid device ordinal",
    ],
    "precision": [
        "ValueError: fp16 mixed precision is not supported on 'tpu'.",
        "RuntimeError: expected m1 and m2 to have the same dtype, but got: float != c10::BFloat16",
        "ValueError: bf16 mixed precision requires a supported device.",
        "ValueError: Your setup doesn't support bf16/gpu.",
        "RuntimeError: mat1 and mat2 must have the same dtype, but got Float and BFloat16",
        "RuntimeError: Input type (torch.cuda.FloatTensor) and weight type (torch.cuda.HalfTensor) should be the same",
    ],
    "disk_full": [
        *(
            "safetensors._safetensors_rust.SafetensorError: Error while serializing: I/O error: " + reason
            for reason in ("No space left on device (os error 28)", "Quota exceeded (os error 122)", "File too large")
        ),
        "OSError: [WinError 112] Espacio en disco insuficiente",
        "SafetensorError: Error while serializing: I/O error: 磁盘空间不足。 (os error 112)",
    ],
    "access": [
        "OSError: You are trying to access a gated repo.",
        "huggingface_hub.errors.RepositoryNotFoundError: 404 Client Error.",
        "PermissionError: [Errno 13] Permission denied: '/out'",
    ],
    "unknown": ["KeyError: 'loss'", "IndexError: list index out of range", "AssertionError"],
}


def traceback(last, rank=None, source="loss = model(**batch)"):
    lines = ["Traceback (most recent call last):", '  File "train.py", line 9, in <module>', f"    {source}", last]
    return "".join(f"{line}\n" if rank is None else f"[rank{rank}]: {line}\n" for line in lines)


def diagnose(log):
    return diagnose_log(read_log(io.BytesIO(log.encode())))


@pytest.mark.parametrize(("cause", "line"), [(cause, line) for cause, lines in LINES.items() for line in lines])
@pytest.mark.parametrize("prefix", ["", "[rank3]: ", " 2: [default0]:", "2025-01-01T10:00:00.5Z node1: "])
def test_messages_name_their_cause(cause, line, prefix):
    assert diagnose(f"{prefix}{STEP}{prefix}{line}\n").cause == cause


def test_every_cause_has_signatures_and_examples():
    named_by_workers = {"reward", "engine"}
    assert {row.cause for row in SIGNATURES} == set(LINES) == set(CAUSES) - named_by_workers


def spell(parsed, dice):
    """Some text that a parsed pattern matches. Hypothesis does this too, but takes half a minute for the table."""
    spellings = {
        "LITERAL": chr,
        "ANY": lambda _: "~",
        "RANGE": lambda ends: chr(ends[0]),
        "CATEGORY": lambda kind: {"CATEGORY_DIGIT": "1", "CATEGORY_SPACE": " "}.get(str(kind), "q"),
        "IN": lambda options: spell([dice.choice(options)], dice),
        "BRANCH": lambda branch: spell(dice.choice(branch[1]), dice),
        "SUBPATTERN": lambda group: spell(group[3], dice),
        "MAX_REPEAT": lambda repeat: spell(repeat[2], dice) * min(repeat[1], repeat[0] + dice.randrange(2)),
    }
    return "".join(spellings.get(str(kind), lambda _: "")(value) for kind, value in parsed)


@pytest.mark.parametrize("signature", SIGNATURES, ids=lambda signature: signature.cause)
def test_no_pattern_is_lost_to_the_shortcuts(signature):
    dice = random.Random(0)
    parsed = [re._parser.parse(pattern) for pattern in signature.patterns]
    lines = list(filter(signature.pattern.search, {spell(each, dice) for each in parsed for _ in range(30)}))
    assert len(lines) >= len(parsed)
    assert [line for line in lines if not find_signature(line)] == []


@pytest.mark.parametrize("cause", MESSAGES)
def test_drills_name_their_own_cause(cause):
    assert diagnose_exception(RuntimeError(f"{MESSAGES[cause]} (recovery.drill)")).cause == cause


STORIES = {
    "cublas after an assert": ("index_out_of_range", f"{ASSERT}\n" + traceback(CUBLAS)),
    "assert flushed after cublas": ("index_out_of_range", traceback(CUBLAS) + ASSERT),
    "nccl wraps memory": ("out_of_memory", traceback(NCCL, 1) + "[rank1]: Cuda failure 2 'out of memory'\n"),
    "sampling asserts on nan": (
        "nonfinite",
        traceback("RuntimeError: CUDA error: device-side assert triggered")
        + "TensorCompare.cu:110: Assertion `probability tensor contains either `inf`, `nan` or element < 0` failed.",
    ),
    "peers speak first": ("out_of_memory", traceback(PEER, 0) + traceback(OOM, 1) + SUMMARY.format(1)),
    "own bug, then peers": ("unknown", traceback("KeyError: 'x'", 1) + traceback(PEER, 0) + SUMMARY.format(-6)),
    "own bug, then another": ("unknown", traceback("KeyError: 'x'", 1) + traceback(OOM, 0)),
    "killed peer": ("crash", traceback(PEER, 0) + SUMMARY.format(-9)),
    "killed for memory": ("host_out_of_memory", SUMMARY.format(-9) + LINES["host_out_of_memory"][0]),
    "time-out, then signals": ("communication", f"{TIMEOUT}\n" + SUMMARY.format(-6) + SUMMARY.format(-9)),
    "only a summary": ("unknown", SUMMARY.format(1)),
    "only an abort": ("crash", SUMMARY.format(-6)),
    "wrapped": ("out_of_memory", traceback(OOM) + CAUSED + traceback("RuntimeError: training failed")),
    "gated behind network": ("access", traceback(OFFLINE) + CAUSED + traceback(LINES["access"][0])),
    "reward": ("unknown", traceback(OFFLINE) + CAUSED + traceback("a.RewardError: judge: Permission denied")),
    "quoted source": ("unknown", traceback("TypeError: no", source='check("CUDA out of memory")')),
    "steps flushed late": ("out_of_memory", traceback(OOM) + STEP * 9 + TIMEOUT),
    "survived, then died": ("disk_full", traceback(OOM) + STEP * 9 + traceback(LINES["disk_full"][0])),
    "network recovered": ("crash", traceback(OFFLINE) + STEP + "Killed\n"),
    "skipping for ever": ("nonfinite", STEP.replace("0.8", "nan") * 40),
    "nan to the end": ("nonfinite", STEP + "{'loss': nan}\n" * 5 + "{'train_runtime': 9, 'train_loss': 0.4}\n"),
    "an abort after the end": ("crash", "{'train_runtime': 9}\nterminate called without an active exception\n"),
    "an abort that says why": (
        "out_of_memory",
        "terminate called after throwing an instance of 'c10::Error'\n  what():  CUDA error: out of memory\nAborted\n",
    ),
    "a time-out aborts": ("communication", f"{TIMEOUT}\nterminate called recursively\n  what():  stopped\n"),
    "paging, then denied": (
        "host_out_of_memory",
        traceback("OSError: [WinError 1455] 页面文件太小") + traceback("PermissionError: [WinError 5] 拒绝访问。"),
    ),
    "wrapped by rich": (
        "kernel_mismatch",
        "ImportError: /env/fast_kernels.so: undefined \nsymbol: _ZN3c104cuda9SetDeviceEi\n" + SUMMARY.format(1),
    ),
    "wrapped between ranks": (
        "out_of_memory",
        f"[rank1]: RuntimeError: CUDA error: out of\n[rank0]: saving\n[rank1]: memory\n[rank0]: {PEER}\n",
    ),
    "advice is no continuation": ("unknown", traceback("KeyError: 'x'") + "If you see CUDA out of memory, retry.\n"),
    "after a bar": ("out_of_memory", f" 5%|#  | 5/100 [00:10<01:20,  1.1it/s, loss=2.1]{OOM}"),
}


@pytest.mark.parametrize("story", STORIES)
def test_the_root_cause_is_found(story):
    cause, log = STORIES[story]
    assert diagnose(log).cause == cause


@pytest.mark.parametrize("width", [60, 67, 80])
@pytest.mark.parametrize("at_spaces", [True, False])
def test_an_exception_is_understood_wherever_it_is_wrapped(width, at_spaces):
    for cause, lines in LINES.items():
        for line in (line for line in lines if parse_line(line).is_exception):
            pieces = textwrap.wrap(line, width) if at_spaces else re.findall(f".{{1,{width}}}", line)
            found = diagnose(traceback("\n".join(pieces)))
            assert found and found.cause == cause, pieces


def test_an_abort_is_shown_by_its_own_words():
    log = "terminate called after throwing an instance of 'std::system_error'\n  what():  Broken pipe\nAborted\n"
    assert diagnose(log).evidence == "what():  Broken pipe"


def test_an_unknown_error_is_shown_by_its_final_line():
    found = diagnose(traceback("KeyError: 'a'") + CAUSED + traceback("ValueError: no column a"))
    assert (found.cause, found.evidence) == ("unknown", "ValueError: no column a")


@pytest.mark.parametrize("line", LINES["communication"])
def test_peer_errors_weigh_less_than_real_ones(line):
    assert diagnose(line).weight == Weight.FOLLOWS


@pytest.mark.parametrize(
    "noise",
    [
        "WARNING:hub:Could not cache the file: [Errno 13] Permission denied",
        "[W101 socket.cpp:4] [c10d] The client socket has failed to connect to [localhost]:29500 (errno: 97).",
        "'(ReadTimeoutError(\"HTTPSConnectionPool(host='hub', port=443)\"))' thrown while requesting\nRetrying in 1s",
        "wandb: Network error (ConnectionError), entering retry loop.",
        "If you see CUDA out of memory, lower the batch size.",
        "    except torch.OutOfMemoryError:",
        '  "retry_on": "CUDA out of memory",\nTORCH_NCCL_ASYNC_ERROR_HANDLING=1\nlogging_nan_inf_filter=True,',
        "WARNING: Failed to load an extension: /env/image.so: undefined symbol: _ZN3c104cuda9SetDeviceEi",
        "[INFO] handlers are installed for SIGTERM and SIGABRT",
        "prompt: what does Segmentation fault mean?",
        "[INFO] [loss_scaler.py:190] [deepspeed] OVERFLOW! Rank 0 Skipping step. Attempted loss scale: 65536",
        STEP.replace("0.8", "nan") * 4 + STEP.replace("0.8", "inf"),
        "best loss: inf, tokens 3221225477, exit code 0",
        "{'loss': nan}\n" + STEP,
        "Exception ignored in: <function Pool.__del__>\n" + traceback("TypeError: 'NoneType' is not callable"),
        traceback(OFFLINE) + STEP,
        traceback(OOM) + STEP + "{'train_runtime': 9.0, 'train_loss': 0.4}",
    ],
)
def test_a_healthy_log_gets_no_cause(noise):
    assert diagnose(STEP + noise + "\n") is None


@pytest.mark.parametrize(
    ("status", "cause", "evidence"),
    [
        (-9, "crash", "SIGKILL"),
        (-40, "crash", "40"),
        (3, "crash", "status 3"),
        (3221225477, "crash", "0xC0000005 (access violation)"),
        (-1073741819, "crash", "0xC0000005"),
        (0xC0000017, "host_out_of_memory", "0xC0000017"),
    ],
)
def test_exit_statuses(status, cause, evidence):
    found = diagnose_exit(status)
    assert found.cause == cause and evidence in found.evidence


def in_two_members(data):
    return gzip.compress(data[:30]) + gzip.compress(data[30:])


@pytest.mark.parametrize("pack", [bytes, gzip.compress, in_two_members, lambda data: gzip.compress(data)[:-8]])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_encodings_colours_and_bars(encoding, pack, monkeypatch):
    monkeypatch.setattr(log_files, "BLOCK_BYTES", 101)
    log = f"café\r\n 1%| | 1/99\r 2%| | 2/99\r\x1b[1;31m{OOM}\x1b[0m\r\n"
    assert diagnose_lines(read_log(io.BytesIO(pack(log.encode(encoding))))).evidence == OOM


def test_a_long_log_with_an_endless_line_takes_little_memory():
    stream = io.BytesIO(STEP.encode() * 2_000 + b"x" * 40_000_000 + b" CUDA error: out of memory\n")
    tracemalloc.start()
    found = diagnose_lines(read_log(stream))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.cause == "out_of_memory" and "out of memory" in found.evidence and len(found.evidence) < 1100
    assert peak < 20_000_000


def test_the_command_reads_standard_input_without_torch():
    command = [sys.executable, "-X", "importtime", "-m", "ftlaunch", "diagnose", "-", "--json"]
    done = subprocess.run(command, input=traceback(OOM), capture_output=True, text=True, check=True)
    fix = CAUSES["out_of_memory"].fix
    assert json.loads(done.stdout) == {"cause": "out_of_memory", "action": "shrink", "evidence": OOM, "fix": fix}
    assert "torch" not in done.stderr


def test_the_command_on_healthy_and_missing_logs(tmp_path, capsys):
    (tmp_path / "log").write_text(STEP)
    assert main(["diagnose", str(tmp_path / "log"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["cause"] is None
    assert main(["diagnose", str(tmp_path / "absent")]) == main(["diagnose", str(tmp_path)]) == 2


def test_nccl_on_a_bound_gpu_gets_the_fix_for_that():
    log = f"n1:7:7 [0] transport/p2p.cc:290 NCCL WARN Cuda failure 101 'invalid device ordinal'\n{NCCL}\n"
    assert "--gpu-bind=none" in diagnose(log).fix


def test_routine_lines_are_passed_over_unparsed_but_not_what_is_glued_to_them(monkeypatch):
    routine = ["node-1:412:587 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/IPC", "[rank1]:[2026-01-02] [INFO] ok"]
    parsed, parse_line = [], diagnosis.parse_line
    monkeypatch.setattr(diagnosis, "parse_line", lambda raw: parsed.append(raw) or parse_line(raw))
    lines = [*routine, "RuntimeError: CUDA error: unspecified launch failure", *routine]
    assert diagnosis.diagnose_lines(lines).cause == "cuda_fault" and len(parsed) == 1
    assert diagnosis.diagnose_lines([f"{routine[1]} step 3 loss=nan"]).cause == "nonfinite"
