"""Which probes a machine must pass, and what it means when one fails. The caller never touches a device."""

import importlib.util
import tempfile
from dataclasses import dataclass, field, replace
from typing import Any

from ftlaunch.failures.causes import CAUSES
from ftlaunch.failures.diagnosis import Diagnosis
from ftlaunch.findings import Finding, error, has_errors, note, warning
from ftlaunch.hardware.builds import which_build
from ftlaunch.hardware.environment import allocator_environment, fixed_order_environment, unless_set_by_user
from ftlaunch.hardware.host import read_host
from ftlaunch.hardware.machine import Machine, Reading
from ftlaunch.hardware.trials import Probe, Verdict, run_probes
from ftlaunch.processes.children import Children
from ftlaunch.processes.task import Call, ChildTask

PRELOAD = ["ftlaunch.hardware.reading", "ftlaunch.hardware.probes"]
READ_MACHINE = ChildTask[[bool], Reading]("ftlaunch.hardware.reading:read_machine", "reading the devices", seconds=180)
PROBE_SECONDS = 90
"""Generous: where children cannot be forked, it includes importing torch from a cold disk."""
KERNEL = ChildTask[[str], None]("ftlaunch.hardware.probes:kernel", "a kernel", PROBE_SECONDS)
COPIES = ChildTask[[list[str]], bool]("ftlaunch.hardware.probes:copies", "copying between the GPUs", PROBE_SECONDS)
LAYER = ChildTask[[str], None]("ftlaunch.hardware.probes:quantized_layer", "a bitsandbytes layer", PROBE_SECONDS)
PACKAGE = ChildTask[[str, str], None]("ftlaunch.hardware.probes:optional_kernel", "a kernel package", PROBE_SECONDS)
COLLECTIVE = ChildTask[[int, list[str], str, str], None](
    "ftlaunch.hardware.probes:collective", "a collective", PROBE_SECONDS
)
OPTIONAL_KERNELS = {"flash_attn": "flash_attn", "liger_kernel": "liger_kernel.transformers"}
"""Each package, and the module whose import loads its compiled parts."""
PEER_FIX = "turn off the IOMMU and PCI access control (ACS) in the firmware, or update the driver"


def detect_hardware(
    children: Children, *, thorough: bool = False, cpu_only: bool = False, bitsandbytes: bool = False
) -> tuple[Machine, list[Finding]]:
    """Reads the machine and proves what a run is about to use; if `thorough`, everything, noting each success."""
    environment = {"CUDA_VISIBLE_DEVICES": "-1"} if cpu_only else {}
    probe = Probe(doing=READ_MACHINE.doing, calls=[READ_MACHINE(cpu_only)], environment=environment)
    (verdict,) = run_probes(children, [probe])
    if failure := verdict.failure:
        fix = failure.fix or "check that `nvidia-smi` and `python -c 'import torch'` work; if not, reboot or reinstall"
        return read_host(), [error(failure.cause, f"{probe.doing} failed: {failure.evidence}", fix)]
    reading: Reading = verdict.result
    machine = reading.machine
    findings = reading.findings
    if has_errors(findings):
        return machine, findings
    checks = HardwareChecks(children, machine, thorough, one_by_one=reading.is_exclusive)
    checks.run(bitsandbytes)
    return checks.machine, findings + checks.findings


@dataclass
class HardwareChecks:
    children: Children
    machine: Machine
    thorough: bool = False
    one_by_one: bool = False
    findings: list[Finding] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._devices: list[str] = [self.machine.device]
        self._environment = {"CUDA_VISIBLE_DEVICES": "-1"}
        if self.machine.device == "cuda":  # Named as the workers will name them, so that is proven too.
            ids = [gpu.id or str(number) for number, gpu in enumerate(self.machine.gpus)]
            self._devices = [f"cuda:{number}" for number in range(len(ids))]
            self._environment = {"CUDA_VISIBLE_DEVICES": ",".join(ids)}

    def run(self, bitsandbytes: bool) -> None:
        devices = self._devices
        first = self._devices[0]
        packages = [name for name in OPTIONAL_KERNELS if importlib.util.find_spec(name)]
        probes = {device: self._probe(KERNEL(device), doing=f"a kernel on {self._name(device)}") for device in devices}
        if len(devices) > 1:
            probes["copies"] = self._probe(COPIES(devices), if_wrong="communication")
        if bitsandbytes or self.thorough:
            probes["layer"] = self._probe(LAYER(first), if_wrong="kernel_mismatch")
        for name in packages:
            probes[name] = self._probe(PACKAGE(OPTIONAL_KERNELS[name], first), doing=name, if_wrong="kernel_mismatch")
        verdicts = dict(zip(probes, self._run(*probes.values()), strict=True))

        if self._lacks_expandable_segments(verdicts[first]):
            self.machine = replace(self.machine, expandable_segments=False)
            self.findings.append(note("allocator", "this GPU's driver has no expandable segments, so they stay off"))
            self.run(bitsandbytes)
            return
        for device in devices:
            if failure := verdicts[device].failure:
                self.findings.append(error(failure.cause, _message(probes[device], failure), self._fix(failure)))
        if has_errors(self.findings):  # The other probes would only say the same in other words.
            return
        if "copies" in probes:
            self._judge_copies(probes["copies"], verdicts["copies"])
        if "layer" in probes and (failure := verdicts["layer"].failure):
            fix = (
                "run `python -m bitsandbytes` for details, then `pip install --force-reinstall --no-deps bitsandbytes`"
            )
            self.findings.append(_library_finding(probes["layer"], failure, fix, is_needed=bitsandbytes))
        for name in packages:
            if failure := verdicts[name].failure:
                fix = f"training goes without it; reinstall it for this torch, or `pip uninstall {name}`"
                self.findings.append(_library_finding(probes[name], failure, fix, is_needed=False))
            elif self.machine.device == "cuda":
                self.machine = replace(self.machine, kernels=[*self.machine.kernels, name])
        if len(devices) > 1 or self.thorough:
            self._prove_collective()

    def _lacks_expandable_segments(self, verdict: Verdict) -> bool:
        is_unsupported = verdict.failure and "operation not supported" in verdict.failure.evidence
        return bool(is_unsupported and unless_set_by_user(allocator_environment(self.machine)))

    def _name(self, device: str) -> str:
        if self.machine.device != "cuda":
            return f"the {device.upper()}"
        return f"{device} ({self.machine.gpus[self._devices.index(device)].name})"

    def _probe(self, *calls: Call[Any], doing: str = "", **options: Any) -> Probe:
        allocator = unless_set_by_user(allocator_environment(self.machine))
        options["environment"] = self._environment | allocator | options.get("environment", {})
        return Probe(doing=doing or calls[0].task.doing, calls=calls, **options)

    def _run(self, *probes: Probe) -> list[Verdict]:
        verdicts = run_probes(self.children, probes, self.one_by_one)
        passed = [probe for probe, verdict in zip(probes, verdicts, strict=True) if not verdict.failure]
        self.findings += [note("proven", f"{probe.doing} works") for probe in passed if self.thorough]
        return verdicts

    def _fix(self, failure: Diagnosis) -> str:
        if failure.fix:
            return failure.fix
        if failure.cause in ("kernel_mismatch", "driver_mismatch") and self.machine.torch.cuda and self.machine.gpus:
            return which_build(self.machine)
        if failure.cause == "out_of_memory":
            return "see `nvidia-smi` for what fills the GPU, and choose free ones with CUDA_VISIBLE_DEVICES"
        if failure.cause == "host_out_of_memory":
            return CAUSES[failure.cause].fix
        if self.machine.device == "cuda":
            return "look for Xid lines in `dmesg`, and reset that GPU or leave it out with CUDA_VISIBLE_DEVICES"
        return "reinstall torch: pip install --force-reinstall torch"

    def _judge_copies(self, probe: Probe, verdict: Verdict) -> None:
        if verdict.failure:
            self._give_up_on_peers(_message(probe, verdict.failure))
        else:
            self.machine = replace(self.machine, peer_to_peer="ok" if verdict.result else "absent")

    def _give_up_on_peers(self, why: str) -> None:
        self.machine = replace(self.machine, peer_to_peer="broken")
        self.findings.append(warning("communication", f"{why}; direct copies between GPUs will not be used", PEER_FIX))

    def _collective(self) -> Probe:
        has_nccl = self.machine.device == "cuda" and self.machine.torch.nccl
        devices = self._devices if has_nccl else ["cpu", "cpu"]
        backend = "nccl" if has_nccl else "gloo"
        folder = tempfile.mkdtemp(dir=self.children.scratch)
        calls = [COLLECTIVE(rank, devices, backend, folder) for rank in range(len(devices))]
        # NCCL's exceptions are vague; its warnings carry the CUDA error behind them.
        environment = {"NCCL_DEBUG": "WARN"} | unless_set_by_user(fixed_order_environment(len(devices)))
        if self.machine.peer_to_peer == "broken":
            environment["NCCL_P2P_DISABLE"] = "1"
        doing = f"a collective of {len(devices)} process(es) over {backend}"
        return self._probe(*calls, doing=doing, environment=environment, if_wrong="communication")

    def _prove_collective(self) -> None:
        probe = self._collective()
        if not (failure := self._run(probe)[0].failure):
            return
        is_needed = len(self._devices) > 1 and self.machine.torch.nccl
        is_transport = failure.cause in ("hang", "communication", "cuda_fault", "crash", "unknown")
        if is_needed and is_transport and self.machine.peer_to_peer == "ok":
            # Plain copies can work where NCCL's own use of the same path hangs.
            trusting = self.machine
            self.machine = replace(self.machine, peer_to_peer="broken")
            if not self._run(self._collective())[0].failure:
                self._give_up_on_peers(_message(probe, failure))
                return
            self.machine = trusting
        network = "check NCCL_SOCKET_IFNAME, GLOO_SOCKET_IFNAME and /dev/shm, or use one GPU (CUDA_VISIBLE_DEVICES=0)"
        fix = failure.fix or (network if is_transport else self._fix(failure))
        self.findings.append((error if is_needed else warning)(failure.cause, _message(probe, failure), fix))


def _message(probe: Probe, failure: Diagnosis) -> str:
    return f"{probe.doing} failed: {failure.evidence}"


def _library_finding(probe: Probe, failure: Diagnosis, fix: str, is_needed: bool) -> Finding:
    cause = "kernel_mismatch" if failure.cause == "unknown" else failure.cause
    return (error if is_needed else warning)(cause, _message(probe, failure), fix)
