"""Each node's own checks, and whether the nodes agree."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ftlaunch.cluster.group import Group
from ftlaunch.cluster.placement import Placement
from ftlaunch.config.schema import Config
from ftlaunch.findings import Finding, error
from ftlaunch.hardware.machine import Machine
from ftlaunch.launch.inspection import examine_machine, versions
from ftlaunch.processes.children import Children
from ftlaunch.run.continuation import changes_between
from ftlaunch.run.folder import RunFolder


@dataclass(frozen=True, kw_only=True)
class Node:
    name: str
    machine: Machine
    findings: list[Finding]
    config: Config
    versions: dict[str, str]
    sees_run_folder: bool


def join(placement: Placement, config: Config) -> Group:
    """Meets the other supervisors, if there are any."""
    if placement.size == 1:
        return Group(placement)
    from ftlaunch.cluster.rendezvous import StoreGroup  # It imports torch.

    return StoreGroup(placement, config.recovery.node_wait_seconds)


def examine_nodes(group: Group, children: Children, config: Config, run: RunFolder) -> tuple[list[Node], list[Finding]]:
    """One report for each node, the leader's first, and what they found."""
    place = group.placement
    several = place.nodes > 1

    def leave_marker() -> str:
        name = f".shared-{uuid.uuid4().hex}"
        if several:
            (run.path / name).touch()
        return name

    marker = run.path / group.run_on_leader(str, leave_marker)

    def examine() -> Node:
        machine, findings = examine_machine(children, config)
        return Node(
            name=place.node_name,
            machine=machine,
            findings=findings,
            config=config,
            versions=versions(),
            sees_run_folder=not several or marker.name in [entry.name for entry in run.path.glob(".shared-*")],
        )

    try:
        nodes = group.run_collectively(Node, examine, here=place.local_index == 0)
    finally:
        if group.is_leader:
            marker.unlink(missing_ok=True)
    if not several:
        return nodes, nodes[0].findings
    named = [replace(each, message=f"{node.name}: {each.message}") for node in nodes for each in node.findings]
    return nodes, named + [finding for node in nodes[1:] for finding in _differences(nodes[0], node, run)]


def weakest(nodes: list[Node]) -> Machine:
    """The machine to plan for: the one plan must fit on every node."""
    machines = [node.machine for node in nodes]
    gpus = [min(alike, key=lambda gpu: gpu.free_gib) for alike in zip(*(each.gpus for each in machines), strict=False)]
    return replace(
        min(machines, key=lambda each: each.host_free_gib or each.host_memory_gib),
        nodes=len(nodes),
        gpus=gpus,
        cores=min(each.cores for each in machines),
        cpu_bf16=all(each.cpu_bf16 for each in machines),
        peer_to_peer="broken" if any(each.peer_to_peer == "broken" for each in machines) else machines[0].peer_to_peer,
    )


def _differences(first: Node, node: Node, run: RunFolder) -> Iterator[Finding]:
    def differs(what: str, fix: str) -> Finding:
        return error("node_mismatch", f"{node.name} differs from {first.name}: {what}", fix)

    if not node.sees_run_folder:
        message = f"{node.name} does not share the run folder {run.path} with {first.name}"
        yield error("node_mismatch", message, "set run.dir to a folder on a file system that all nodes share")
    for name, version in node.versions.items():
        if version != first.versions.get(name):
            yield differs(f"it has {name} {version}, not {first.versions.get(name)}", "use one environment everywhere")
    if (kinds := [gpu.capability for gpu in node.machine.gpus]) != [gpu.capability for gpu in first.machine.gpus]:
        yield differs(f"its GPUs have capabilities {kinds}", "ask for nodes with the same GPUs")
    for key, change in changes_between(first.config, node.config).items():
        if not key.startswith(
            ("run.", "data.path", "data.eval_path", "data.sources", "data.eval_sources", "recovery.drill")
        ):
            yield differs(change, "give every node the same command")
