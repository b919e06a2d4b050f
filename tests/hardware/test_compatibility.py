import json
from dataclasses import asdict, replace

import pytest
import torch

from ftlaunch.findings import Refusal
from ftlaunch.hardware.builds import PUBLISHED, has_cubin
from ftlaunch.hardware.compatibility import check_machine, supports_bf16
from ftlaunch.hardware.machine import Gpu, Machine, TorchBuild
from ftlaunch.hardware.profile import read_profile

NEW = TorchBuild(version="2.13.0", cuda="13.0", arch_list=["sm_75", "sm_80", "sm_86", "sm_90", "compute_90"])
OLD = TorchBuild(version="2.13.0", cuda="12.6", arch_list=["sm_60", "sm_70", "sm_80", "sm_90a", "compute_90a"])
ROCM = TorchBuild(version="2.13.0", hip="7.0", arch_list=["gfx90a", "gfx942"])


def machine(capability, driver, build):
    gpus = [Gpu(name="card", capability=capability, memory_gib=24, free_gib=23)] * 2
    return Machine(os="linux", host_memory_gib=64, driver_cuda=driver, torch=build, gpus=gpus)


@pytest.mark.parametrize(
    ("capability", "driver", "build", "level", "code", "fix"),
    [
        ("8.0", "12.0", NEW, "error", "driver_mismatch", "whl/cu126"),
        ("8.0", "11.4", NEW, "error", "driver_mismatch", "driver 580"),
        ("8.0", None, NEW, "error", "driver_mismatch", "driver 580"),
        ("7.0", "13.0", NEW, "error", "kernel_mismatch", "whl/cu126"),
        ("12.0", "13.0", OLD, "error", "kernel_mismatch", "whl/cu130"),
        ("12.0", "13.0", NEW, "warning", "kernel_mismatch", "whl/cu130"),
        ("12.0", "13.0", replace(NEW, cuda="13.2"), "error", "kernel_mismatch", "whl/cu130"),
        ("3.7", "13.0", NEW, "error", "kernel_mismatch", "TORCH_CUDA_ARCH_LIST"),
        ("8.9", "12.9", TorchBuild(version="2.13.0+cpu"), "error", "kernel_mismatch", "whl/cu129"),
        ("gfx1030", None, ROCM, "error", "kernel_mismatch", "ROCm"),
    ],
)
def test_a_mismatch_says_what_to_install(capability, driver, build, level, code, fix):
    (finding,) = check_machine(machine(capability, driver, build))
    assert (finding.level, finding.code) == (level, code) and fix in finding.fix


@pytest.mark.parametrize(
    "suited", [("8.9", "13.0", NEW), ("7.0", "12.0", OLD), ("9.0", "13.1", OLD), ("gfx942", None, ROCM)]
)
def test_what_suits_passes(suited):
    assert check_machine(machine(*suited)) == []


def test_little_shared_memory_and_disk_are_warnings():
    cramped = replace(machine("8.0", "13.0", NEW), shared_memory_gib=0.06, disk_free_gib=0.1)
    assert [each.code for each in check_machine(cramped)] == ["host_out_of_memory", "disk_full"]


def test_the_tables_agree_with_torch():
    theirs = torch.cuda.PYTORCH_RELEASES_CODE_CC
    common = PUBLISHED.keys() & theirs.keys()  # Later releases drop some CUDA versions.
    assert len(common) >= 2
    for cuda in common if torch.__version__ >= "2.13" else ():  # Earlier wheels had other targets.
        assert {name: set(codes) for name, codes in PUBLISHED[cuda].items()} == theirs[cuda]
    known = [code for code in torch.cuda.DEVICE_REQUIREMENT if code != 101]  # 10.1 was renamed 11.0.
    for code in known:
        for device in known:
            expected = device in torch.cuda.DEVICE_REQUIREMENT[code]
            assert has_cubin([f"sm_{code}"], f"{device / 10:.1f}") == expected, (code, device)


def test_bf16_follows_the_real_capability():
    expected = {"7.0": False, "8.0": True, "12.0": True, "gfx906": False, "gfx90a": True, "": False}
    assert {each: supports_bf16(machine(each, "13.0", NEW)) for each in expected} == expected


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"format": 2}, "format 2"),
        ({"format": None}, "not a hardware profile"),
        ({"os": "plan9"}, "os: input should be 'linux', 'windows' or 'macos'"),
        ({"host_memory_gib": "64"}, "host_memory_gib: input should be a valid number"),
        ({"host_memory_gib": float("nan")}, "cannot be nan"),
        ({"nodes": 0}, "nodes cannot be 0"),
        ({"driver_cuda": "new"}, "driver_cuda must be a version"),
        ({"torch": {}}, "torch.version: field required"),
        ({"gpus": 2}, "gpus: input should be a valid array"),
        ({"gpus": [{"name": "a", "capability": "sm_80", "memory_gib": 1, "free_gib": 1}]}, "gpus[0].capability"),
    ],
)
def test_a_bad_profile_is_refused(change, said, tmp_path):
    file = tmp_path / "machine.json"
    file.write_text(json.dumps(asdict(machine("8.0", "13.0", NEW)) | change))
    with pytest.raises(Refusal) as refusal:
        read_profile(str(file))
    assert said in str(refusal.value)


def test_profile_files(tmp_path):
    file, original = tmp_path / "machine.json", machine("8.0", "13.0", NEW)
    with pytest.raises(Refusal, match="cannot read"):
        read_profile(str(file))
    file.write_text("{")
    with pytest.raises(Refusal, match="not JSON"):
        read_profile(str(file))
    file.write_text(json.dumps(asdict(original)), encoding="utf-16")  # As PowerShell redirects.
    assert read_profile(str(file)) == original
