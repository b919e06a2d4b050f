"""NVML's calls are replaced by a stand-in; everything above them is real."""

from types import SimpleNamespace

import pynvml
import pytest
import torch

from ftlaunch.hardware import nvml
from ftlaunch.hardware.reading import read_machine

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a real GPU would contradict the NVML stand-in")


def answer(value):
    if isinstance(value, Exception):
        raise value
    return value


@pytest.fixture
def nvml_stand_in(monkeypatch, tmp_path):
    def install(*cards, init=None):
        unsupported = pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        calls = {
            "Init": lambda: answer(init),
            "Shutdown": lambda: None,
            "SystemGetDriverVersion": lambda: "560.35",
            "SystemGetCudaDriverVersion_v2": lambda: 12060,
            "DeviceGetCount": lambda: len(cards),
            "DeviceGetHandleByIndex": lambda index: answer(cards[index]),
            "DeviceGetName": lambda card: "A100",
            "DeviceGetUUID": lambda card: card["uuid"],
            "DeviceGetCudaComputeCapability": lambda card: (8, 0),
            "DeviceGetMemoryInfo": lambda card: SimpleNamespace(total=80 * 2**30, free=60 * 2**30),
            "DeviceGetComputeMode": lambda card: 0,
            "DeviceGetTotalEccErrors": lambda card, *_: answer(card.get("ecc", unsupported)),
            "DeviceGetComputeRunningProcesses": lambda card: [SimpleNamespace(pid=p) for p in card.get("pids", [])],
            "DeviceGetMigMode": lambda card: answer([1, 1] if "mig" in card else unsupported),
            "DeviceGetMaxMigDeviceCount": lambda card: 7,
            "DeviceGetMigDeviceHandleByIndex": lambda card, slot: answer(card["mig"].get(slot, unsupported)),
        }
        for name, call in calls.items():
            assert hasattr(pynvml, f"nvml{name}")
            monkeypatch.setattr(pynvml, f"nvml{name}", call)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(nvml, "PCI_DEVICES", tmp_path)
    return install


def codes(reading, level):
    return [finding.code for finding in reading.findings if finding.level == level]


def test_a_gpu_that_torch_cannot_use_is_an_error_unless_the_cpu_is_asked_for(nvml_stand_in, monkeypatch):
    nvml_stand_in({"uuid": "GPU-aa"})
    reading = read_machine(cpu_only=False)
    (problem,) = (finding for finding in reading.findings if finding.level == "error")
    assert "whl/cu126" in problem.fix
    assert (reading.machine.driver_cuda, reading.machine.gpus[0].free_gib) == ("12.6", 60)
    assert codes(read_machine(cpu_only=True), "error") == []
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    hidden = read_machine(cpu_only=False)
    assert (hidden.machine.device, codes(hidden, "error"), codes(hidden, "note")) == ("cpu", [], ["cpu"])


@pytest.mark.parametrize(
    ("setting", "ids", "is_reported"),
    [
        ("1,0", ["GPU-ab", "GPU-aa"], False),
        ("GPU-ab", ["GPU-ab"], False),
        ("1,-1,0", ["GPU-ab"], False),
        ("MIG-y", ["MIG-yy"], False),
        ("2", ["MIG-xx"], False),
        ("MIG-yy,MIG-xx", ["MIG-yy"], True),
        ("0,9,1", ["GPU-aa"], True),
        ("GPU-a", [], True),
        ("0,0", [], True),
    ],
)
def test_visible_devices(nvml_stand_in, monkeypatch, setting, ids, is_reported):
    instances = {0: {"uuid": "MIG-xx"}, 3: {"uuid": "MIG-yy"}}
    nvml_stand_in({"uuid": "GPU-aa"}, {"uuid": "GPU-ab"}, {"uuid": "GPU-cc", "mig": instances})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    reading = read_machine(cpu_only=False)
    assert [gpu.id for gpu in reading.machine.gpus] == ids
    assert ("device_mismatch" in codes(reading, "warning" if ids else "error")) == is_reported


def test_lost_faulty_and_busy_gpus(nvml_stand_in):
    nvml_stand_in({"uuid": "GPU-aa", "ecc": 2, "pids": [1]}, pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST))
    reading = read_machine(cpu_only=False)
    assert {"gpu_lost", "gpu_in_use"} <= set(codes(reading, "warning")) and "gpu_lost" in codes(reading, "error")


def test_a_driver_that_does_not_answer(nvml_stand_in, tmp_path):
    nvml_stand_in(init=pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH))
    assert codes(read_machine(cpu_only=False), "error") == ["driver_mismatch"]
    nvml_stand_in(init=pynvml.NVMLError(pynvml.NVML_ERROR_DRIVER_NOT_LOADED))
    assert codes(read_machine(cpu_only=False), "error") == []
    (tmp_path / "card").mkdir()
    (tmp_path / "card/vendor").write_text("0x10de\n")
    (tmp_path / "card/class").write_text("0x030200\n")
    assert codes(read_machine(cpu_only=False), "error") == ["driver_mismatch"]
