"""Reads this machine and proves it in throw-away children. The caller never imports torch or touches a device."""

from ftlaunch.common.serialization import from_json
from ftlaunch.findings import Finding, error, has_errors
from ftlaunch.hardware.checks import HardwareChecks
from ftlaunch.hardware.host import read_host
from ftlaunch.hardware.machine import Machine
from ftlaunch.hardware.trials import Probe, run_probes
from ftlaunch.processes.children import Children

PRELOAD = ["ftlaunch.hardware.reading", "ftlaunch.hardware.probes"]
READING_SECONDS = 180


def detect_hardware(
    children: Children, *, thorough: bool = False, cpu_only: bool = False, bitsandbytes: bool = False
) -> tuple[Machine, list[Finding]]:
    """The quick form proves what a run is about to use; the thorough one everything, with a note for each success."""
    probe = Probe(
        doing="reading the devices",
        function="ftlaunch.hardware.reading:read_machine",
        arguments=[cpu_only],
        seconds=READING_SECONDS,
        environment={"CUDA_VISIBLE_DEVICES": "-1"} if cpu_only else {},
    )
    (reading,) = run_probes(children, [probe])
    if failure := reading.failure:
        fix = failure.fix or "check that `nvidia-smi` and `python -c 'import torch'` work; if not, reboot or reinstall"
        return read_host(), [error(failure.cause, f"{probe.doing} failed: {failure.evidence}", fix)]
    machine = from_json(Machine, reading.result["machine"])
    findings = [from_json(Finding, finding) for finding in reading.result["findings"]]
    if has_errors(findings):
        return machine, findings
    proof = HardwareChecks(children, machine, thorough, one_by_one=reading.result["exclusive"])
    proof.run(bitsandbytes)
    return proof.machine, findings + proof.findings
