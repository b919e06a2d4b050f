"""Each cause of failure, with its action and its fix. It serves the supervisor, `diagnose` and the docs."""

from dataclasses import dataclass
from typing import Literal

Action = Literal["retry", "shrink", "stop"]


@dataclass(frozen=True)
class Cause:
    action: Action
    meaning: str
    fix: str


CAUSES = {
    "out_of_memory": Cause(
        "shrink",
        "a device ran out of memory",
        "lower data.max_length, use recipe=sft_qlora or more GPUs, and check that nothing else uses the GPU",
    ),
    "host_out_of_memory": Cause(
        "shrink",
        "the host ran out of memory",
        "ask for more memory (slurm.memory, docker's --memory and --shm-size), or lower hardware.processes",
    ),
    "cuda_fault": Cause(
        "retry",
        "a CUDA kernel failed",
        "if it comes back, run `ftlaunch doctor`, look for Xid lines in `dmesg`, and check cooling and power",
    ),
    "gpu_lost": Cause("retry", "a GPU failed", "leave it out with CUDA_VISIBLE_DEVICES, and have it reset or replaced"),
    "communication": Cause(
        "retry",
        "the processes lost contact",
        "look for an earlier error on another rank; otherwise check the network and NCCL_SOCKET_IFNAME",
    ),
    "hang": Cause(
        "retry",
        "training made no progress",
        "see the stacks in the log; if steps really are this slow, raise recovery.hang_seconds",
    ),
    "crash": Cause(
        "retry",
        "a process died without a message",
        "if it comes back, run `ftlaunch doctor`, and reinstall libraries that were built for another torch",
    ),
    "network": Cause(
        "retry", "a network request failed", "check the connection, or download first and set HF_HUB_OFFLINE=1"
    ),
    "nonfinite": Cause(
        "retry",
        "the loss or its gradients became NaN or infinite",
        "lower train.lr, and use train.precision=bf16 or fp32",
    ),
    "diverged": Cause(
        "stop",
        "the loss has left its range for good, or nothing has a gradient",
        "start a new run with a lower train.lr, or resume with recovery.on_divergence=lower_lr",
    ),
    "silent_corruption": Cause(
        "retry",
        "the hardware gave a wrong result without an error",
        "move the run to another machine, and have this one's memory and GPUs tested (`dcgmi diag -r 3`)",
    ),
    "kernel_mismatch": Cause(
        "stop",
        "a library was built for another GPU or CUDA version",
        "run `ftlaunch doctor`, and install the build of torch that it names",
    ),
    "driver_mismatch": Cause(
        "stop",
        "the NVIDIA driver is missing, too old, or does not match its library",
        "update the driver and reboot, or install the build of torch that `ftlaunch doctor` names",
    ),
    "index_out_of_range": Cause(
        "stop",
        "a token or position lies beyond an embedding",
        "resize the embedding after adding tokens (a pad token too), and keep examples within the model's positions",
    ),
    "device_mismatch": Cause(
        "stop",
        "tensors are on different devices, or two ranks share a GPU",
        "move inputs to the model's device, start one rank per GPU, and do not use device_map under several processes",
    ),
    "precision": Cause(
        "stop",
        "the precision does not suit the GPU or the weights",
        "use train.precision=auto: bf16 needs capability 8.0, and trainable weights stay in fp32",
    ),
    "nondeterministic": Cause(
        "stop",
        "an operator has no deterministic form",
        "use train.deterministic=auto, which then goes on without determinism",
    ),
    "disk_full": Cause("stop", "the disk or its quota is full", "free some space, then run the same command again"),
    "access": Cause(
        "stop",
        "a model or file is missing, gated or not permitted",
        "check the name and the permissions; for a gated model, accept its terms and run `hf auth login`",
    ),
    "reward": Cause(
        "stop",
        "a reward, a tool or an environment kept failing",
        "mend it, or the service that it asks, and resume; for a longer outage, raise grpo.outage_seconds",
    ),
    "engine": Cause(
        "retry",
        "the engine that generates died, got stuck, or does not compute the model that is trained",
        "read its log; to go on without vLLM, resume with generation.engine=builtin",
    ),
    "unknown": Cause("retry", "an error that ftlaunch does not know", "read the traceback in the log"),
}


class NonFiniteError(ArithmeticError):
    """A NaN or an infinity that must not reach the weights."""


class SilentCorruptionError(ArithmeticError):
    """A step and its replay, two replicas, or a frozen weight and its checksum disagree."""


class FaultyDeviceError(SilentCorruptionError):
    """The device of the rank that raises it is to blame."""


class Interrupted(Exception):
    """A stop was asked for while a step was waiting out an outage."""


class GraphCaptureError(Exception):
    """A CUDA graph could not be captured, which may have left the process unable to use its GPU."""
