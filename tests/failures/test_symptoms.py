"""Logs of jobs that failed without a traceback. The lines are the libraries' own messages, with made-up details."""

import pytest

from ftlaunch.failures.diagnosis import diagnose_lines, diagnose_log

START = "loading the model\n"
STEP = "{'loss': 1.25, 'grad_norm': 0.8, 'epoch': 0.1}\n"
FINISH = "{'train_runtime': 9.0, 'train_loss': 0.4}\n"
OLD_DRIVER = (
    "cuda.py:182: UserWarning: CUDA initialization: The NVIDIA driver on your system is too old (found version "
    "11040).\n  return torch._C._cuda_getDeviceCount() > 0\n"
)
WANDB = "wandb: Network error (ConnectTimeout), entering retry loop.\n"
WATCHDOG = "[rank1]:[E101 10:00:00.1 ProcessGroupNCCL.cpp:1] [PG ID 0 Rank 1] "
NCCL = "n1:7:9 [0] misc/socket.cc:5 NCCL WARN "
NO_SPACE = "OSError: [Errno 28] No space left on device"

WARNINGS = {
    "driver_mismatch": [
        OLD_DRIVER,
        "a.py:1: UserWarning: CUDA initialization: Unexpected error from cudaGetDeviceCount(). Did you run some cuda "
        "functions before calling NumCudaDevices() that might have already set an error? Error 804: forward",
        "WARNING: CUDA driver version is insufficient for CUDA runtime version",
    ],
    "kernel_mismatch": ["A GPU with CUDA capability sm_120 is not compatible with the current PyTorch installation."],
    "network": [
        WANDB,
        "'(ReadTimeoutError(\"HTTPSConnectionPool(host='hub', port=443)\"))' thrown while requesting HEAD https://hub\n"
        "Retrying in 8s [Retry 5/5].",
        "2026-01-01 10:00:00,1 - WARNING - Retrying (Retry(total=0)) after connection broken by 'ConnectTimeoutError('",
        "Error while downloading from https://hub/a: The read operation timed out\nTrying to resume download...",
        "Connecting to files (files)|10.0.0.1|:443... failed: Connection timed out.",
        "curl: (28) Failed to connect to files port 443 after 130000 ms",
    ],
    "communication": [
        NCCL + "Net : Connect to 10.0.0.2<4000> failed : No route to host",
        NCCL + "Net : Call to recv from 10.0.0.2<4000> failed : Connection timed out",
        NCCL + "socketPollConnect: Connect to 10.0.0.2<4000> returned 113(No route to host) errno 115",
        NCCL + "NET/IB : Got completion from peer 10.0.0.2<4000> with status=12 opcode=0 len=0 vendor err 129 (Recv)",
        "n1:7:9 [0] NCCL INFO socketPollConnect: connect returned No route to host, retrying (34/34) after sleep",
        "[W socket.cpp:6] [c10d] The client socket has failed to connect to n0:4 (errno: 110 - Connection timed out).",
        "n1:7:9 [0] NCCL INFO init.cc:1493 -> 2",
        "INFO:root:Waiting in store based barrier to initialize process group for rank: 5, key: k (world_size=8)",
        " 82% 10/12 [35:04<13:48, 3s/it, loss=0.9]WARNING: One or more tensors were submitted to be reduced, gathered "
        "or broadcasted by subset of ranks and are waiting for remainder of ranks for more than 60 seconds.",
    ],
    "hang": [
        "INFO 01-01 10:00:00 [shm_broadcast.py:4] No available shared memory broadcast block found in 60 seconds.",
        'Thread 0x7f (most recent call first):\n  File "/env/torch/distributed/distributed_c10d.py", line 9 in barrier',
        'Thread 7 (active): "MainThread"\n    all_reduce (torch/distributed/distributed_c10d.py:2501)',
    ],
    "unknown": [
        "2026-01-01 10:00:00,1 - trainer - ERROR - the shard could not be opened",
        'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n    main()',
    ],
}
ERRORS = {
    "driver_mismatch": [
        "nvidia-container-cli: requirement error: unsatisfied condition: cuda>=12.8, please update your driver",
        "ERROR: This container was built for NVIDIA Driver Release 560.35 or later, but",
        OLD_DRIVER + "ValueError: Your setup doesn't support bf16/gpu.",
    ],
    "communication": [
        WATCHDOG + "Received a dump signal due to a collective timeout from this local rank",
        WATCHDOG + "Exception (either an error or timeout) detected by watchdog at work: 8",
        WATCHDOG + "Timeout at NCCL work: 8, last enqueued NCCL work: 10, last completed NCCL work: 7.",
        WATCHDOG + "Some NCCL operations have failed or timed out.",
        WATCHDOG + "Work WorkNCCL(SeqNum=2, OpType=ALLREDUCE) timed out in blocking wait.",
    ],
    "network": [
        "TimeoutError: [Errno 110] Connection timed out",
        "wandb: ERROR Run initialization has timed out after 90.0 sec.",
        'botocore.exceptions.ConnectTimeoutError: Connect timeout on endpoint URL: "https://store/a"',
    ],
    "host_out_of_memory": [
        "n1:7:9 [3] include/shm.h:28 NCCL WARN Call to posix_fallocate failed : No space left on device",
        NCCL + "Error while creating shared memory segment nccl-shm-recv-1-2-3 (size 9637888)",
        f'  File "/lib/multiprocessing/synchronize.py", line 57, in __init__\n    SemLock(\n    ^^^\n{NO_SPACE}',
        f"{NO_SPACE}: '/psm_1a2b'",
        "cp: error writing '/dev/shm/data/train.bin': No space left on device",
    ],
    "disk_full": [f'  File "/lib/multiprocessing/pool.py", line 7, in get\n    raise self._value\n{NO_SPACE}'],
    "kernel_mismatch": [
        "Exception: Installed CUDA version 12.4 does not match the version torch was compiled with 11.8, unable to"
    ],
    "device_mismatch": [
        "ValueError: You can't train a model that has been loaded in 8-bit precision on multiple devices."
    ],
    "unknown": [OLD_DRIVER + "KeyError: 'text'", WANDB + "KeyError: 'text'"],
}


def cases(logs):
    return [(cause, log) for cause, each in logs.items() for log in each]


def diagnose(log):
    return diagnose_log(log.splitlines())


@pytest.mark.parametrize(("cause", "log"), cases(WARNINGS) + cases(ERRORS))
def test_a_log_that_ends_so_shows_a_failure(cause, log):
    assert diagnose(START + log).cause == cause


@pytest.mark.parametrize(("cause", "log"), cases(WARNINGS))
def test_a_warning_is_no_failure_once_the_job_has_got_over_it(cause, log):
    going_on = diagnose(f"{START}{log}\n{STEP}")
    assert (going_on and going_on.cause) == ("driver_mismatch" if cause == "driver_mismatch" else None)
    assert diagnose(f"{START}{log}\n{STEP}{FINISH}") is None


def test_a_tracker_that_retries_beside_training_counts_only_when_steps_have_ceased():
    assert diagnose(STEP + WANDB) is None
    assert diagnose(STEP + WANDB * 3).cause == "network"
    assert diagnose(WANDB * 3 + "wandb: Network error resolved after 0:00:09, resuming normal operation.") is None


@pytest.mark.parametrize(
    "line",
    [
        "E0101 10:00:00.1 7 cuda_dnn.cc:8] Unable to register cuDNN factory: Attempting to register factory",
        "ERROR: pip's dependency resolver does not currently take into account all the packages that are installed.",
        "fatal: not a git repository (or any of the parent directories): .git",
        "n1:7:7 [0] misc/ibvwrap.cc:63 NCCL WARN Failed to open libibverbs.so[.1]",
        "[W101 socket.cpp:4] [c10d] The client socket cannot be initialized to connect to [::]:2 (errno: 97).",
        "[rank0]:[W101 ProcessGroupNCCL.cpp:1] Warning: WARNING: destroy_process_group() was not called before exit",
        "Detected kernel version 5.4.0, which is below the recommended minimum; this can cause the process to hang.",
        "ddp_timeout=1800,\nNCCL_DEBUG=WARN\nlog_level=ERROR",
        "prompt: my connection timed out, what now?",
        WANDB + "".join(f"read shard {number}\n" for number in range(5)),
    ],
)
def test_harmless_lines_are_no_failure_even_as_the_last(line):
    assert diagnose(START + line) is None


def test_a_supervisor_that_saw_the_death_does_not_blame_a_warning():
    assert diagnose_lines((START + WANDB).splitlines()) is None
