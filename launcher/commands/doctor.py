"""Tests this machine with real kernels. Its JSON is a hardware profile, for `ftlaunch plan hardware.profile=FILE`."""

from dataclasses import asdict

from ftlaunch.commands.options import Parser
from ftlaunch.common.terminal import findings_json, print_findings, print_json, say_labelled, say_waiting
from ftlaunch.findings import Exit, has_errors
from ftlaunch.hardware.checks import PRELOAD, detect_hardware
from ftlaunch.hardware.compatibility import supports_bf16
from ftlaunch.hardware.machine import Machine
from ftlaunch.processes.children import Children


def main(argv: list[str]) -> int:
    arguments = Parser("doctor", __doc__, json=True).parse(argv)
    say_waiting("testing this machine")
    with Children(PRELOAD) as children:
        machine, findings = detect_hardware(children, thorough=True)
    if arguments.json:
        print_json(findings_json(findings) | asdict(machine))
    else:
        _show(machine)
        for finding in findings:
            if finding.code == "proven":
                say_labelled("proven", finding.message)
        print_findings(finding for finding in findings if finding.code != "proven")
        if not has_errors(findings):
            precision = "with" if supports_bf16(machine) else "without"
            say_labelled("ready", f"to train on {machine.device}, {precision} native bf16")
    return Exit.REFUSED if has_errors(findings) else Exit.DONE


def _show(machine: Machine) -> None:
    torch = machine.torch
    say_labelled("host", f"{machine.os} on {machine.processor}, {machine.cores} core(s)")
    room = {
        "of memory": machine.host_free_gib,
        "in /dev/shm": machine.shared_memory_gib,
        "on disk": machine.disk_free_gib,
    }
    say_labelled("free", ", ".join(f"{size:.1f} GiB {where}" for where, size in room.items() if size is not None))
    built_for = f"CUDA {torch.cuda}" if torch.cuda else f"ROCm {torch.hip}" if torch.hip else "no CUDA"
    say_labelled("torch", ", ".join([torch.version, built_for, *["NCCL"] * torch.nccl, *torch.arch_list]))
    if machine.driver:
        say_labelled("driver", f"{machine.driver}, for CUDA {machine.driver_cuda}")
    for number, gpu in enumerate(machine.gpus):
        facts = (gpu.name, gpu.capability, f"{gpu.free_gib:.1f} of {gpu.memory_gib:.1f} GiB free", gpu.id)
        say_labelled(f"gpu {number}", ", ".join(filter(None, facts)))
    if len(machine.gpus) > 1:
        say_labelled("peers", f"direct copies are {machine.peer_to_peer}")
