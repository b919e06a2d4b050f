import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ftlaunch.failures.diagnosis import Diagnosis
from ftlaunch.findings import has_errors
from ftlaunch.hardware import checks
from ftlaunch.hardware.checks import PRELOAD, detect_hardware
from ftlaunch.hardware.machine import Gpu, Machine, TorchBuild
from ftlaunch.hardware.profile import read_profile
from ftlaunch.hardware.trials import Probe, Verdict, run_probes
from ftlaunch.processes.children import Children
from ftlaunch.processes.task import ChildTask


@pytest.fixture(scope="module")
def children():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        with Children(PRELOAD) as started:
            yield started


@pytest.mark.release
def test_doctor_proves_the_cpu_and_its_json_is_a_profile(tmp_path):
    (tmp_path / "flash_attn.py").write_text("raise ImportError('flash.so: undefined symbol: _ZN3c104cuda9SetDevice')")
    command = [sys.executable, "-X", "importtime", "-m", "ftlaunch", "doctor", "--json"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "-1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert "torch" not in done.stderr
    findings = json.loads(done.stdout)["findings"]
    proven = " ".join(finding["message"] for finding in findings if finding["code"] == "proven")
    assert "kernel" in proven and "bitsandbytes" in proven and "2 process(es) over gloo" in proven
    assert [(each["level"], each["code"]) for each in findings if "flash_attn" in each["message"]] == [
        ("warning", "kernel_mismatch")
    ]
    (tmp_path / "machine.json").write_text(done.stdout)
    machine = read_profile(str(tmp_path / "machine.json"))
    assert (machine.torch.version, machine.kernels) == (torch.__version__, [])


@pytest.mark.release
def test_probes_that_hang_crash_or_miscompute_get_a_verdict(children):
    def probe(function, *arguments, seconds=90, **options):
        task = ChildTask[[object], None](f"bad_probes:{function}", function, seconds)
        return Probe(doing="", calls=[task(each) for each in arguments], **options)

    probes = [
        probe("hang", None, seconds=0.5),
        probe("segfault", None),
        probe("wrong_numbers", "cpu"),
        probe("empty_copies", ["cpu", "cpu"], if_wrong="communication"),
        probe("one_rank_fails", 0, 1),
        Probe(doing="", calls=[checks.COPIES(["cpu", "cpu"])]),
    ]
    causes = [verdict.failure and verdict.failure.cause for verdict in run_probes(children, probes)]
    assert causes == ["hang", "crash", "cuda_fault", "communication", "kernel_mismatch", None]


@pytest.mark.release
def test_a_failed_kernel_refuses_the_run(children, monkeypatch):
    assert not has_errors(detect_hardware(children, cpu_only=True)[1])
    monkeypatch.setattr(checks.KERNEL, "function", "no_such_module:kernel")
    (problem,) = (finding for finding in detect_hardware(children, cpu_only=True)[1] if finding.level == "error")
    assert "a kernel on the CPU failed" in problem.message


@pytest.mark.parametrize(
    ("failing", "cause", "peers", "levels", "switches"),
    [
        ([], "", "ok", [], [None]),
        (["copies"], "communication", "broken", ["warning"], ["1"]),
        (["collective"], "hang", "broken", ["warning"], [None, "1"]),
        (["collective", "collective1"], "hang", "ok", ["error"], [None, "1"]),
        (["collective"], "kernel_mismatch", "ok", ["error"], [None]),
    ],
)
def test_what_verdicts_on_two_gpus_mean(children, monkeypatch, failing, cause, peers, levels, switches):
    seen = []

    def stand_in_verdict(probe):
        name, switch = probe.calls[0].task.function.partition(":")[2], probe.environment.get("NCCL_P2P_DISABLE")
        assert probe.environment["CUDA_VISIBLE_DEVICES"] == "GPU-a,GPU-b"
        seen.extend([switch] if name == "collective" else [])
        return Verdict(failure=Diagnosis(cause, "")) if name + (switch or "") in failing else Verdict(True)

    monkeypatch.setattr(checks, "run_probes", lambda _, probes, __: [stand_in_verdict(each) for each in probes])
    gpus = [Gpu(name="card", capability="8.9", memory_gib=24, free_gib=23, id=id) for id in ("GPU-a", "GPU-b")]
    build = TorchBuild(version="2.13.0", cuda="13.0", nccl=True)
    proven = checks.HardwareChecks(
        children, Machine(os="linux", host_memory_gib=64, driver_cuda="13.0", torch=build, gpus=gpus)
    )
    proven.run(bitsandbytes=False)
    assert (proven.machine.peer_to_peer, [each.level for each in proven.findings], seen) == (peers, levels, switches)


@pytest.mark.gpu
def test_every_probe_passes_on_gpus(children):
    machine, findings = detect_hardware(children, thorough=True, bitsandbytes=True)
    assert not has_errors(findings), findings
    assert [gpu.capability for gpu in machine.gpus] == [
        "{}.{}".format(*torch.cuda.get_device_capability(index)) for index in range(torch.cuda.device_count())
    ]
    assert all(gpu.id.startswith(("GPU-", "MIG-")) for gpu in machine.gpus)
