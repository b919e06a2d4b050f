"""Each node's own checks, and whether the nodes agree."""

import glob
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ftlaunch.cluster.group import Group
from ftlaunch.common.files import checksum
from ftlaunch.common.serialization import from_json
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
    data: dict[str, str]
    """Checksums of the data files that this node can see."""
    sees_run_folder: bool


def examine_nodes(group: Group, children: Children, config: Config, run: RunFolder) -> tuple[list[Node], list[Finding]]:
    """One report for each node, the leader's first, and what they found."""
    place = group.placement
    marker = run.path / group.broadcast(f".shared-{uuid.uuid4().hex}")
    several = place.nodes > 1
    group.run_collectively(marker.touch, here=several and group.is_leader)

    def examine() -> Node:
        machine, findings = examine_machine(children, config)
        return Node(
            name=place.node_name,
            machine=machine,
            findings=findings,
            config=config,
            versions=versions(),
            data=_data_checksums(config) if several else {},
            sees_run_folder=not several or marker.name in [entry.name for entry in run.path.glob(".shared-*")],
        )

    try:
        nodes = [from_json(Node, node) for node in group.run_collectively(examine, here=place.local_index == 0) if node]
    finally:
        if group.is_leader:
            marker.unlink(missing_ok=True)
    if not several:
        return nodes, nodes[0].findings
    named = [replace(each, message=f"{node.name}: {each.message}") for node in nodes for each in node.findings]
    return nodes, named + [finding for node in nodes[1:] for finding in _differences(nodes[0], node, run)]


def weakest(nodes: list[Node]) -> Machine:
    """The one plan must fit on every node."""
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


def _data_checksums(config: Config) -> dict[str, str]:
    data = config.data
    patterns = filter(None, (data.path, data.eval_path, *(source.path for source in data.sources)))
    matches = [Path(match) for each in patterns for match in glob.glob(each, recursive=True) or [each]]  # noqa: PTH207
    files = [file for match in matches for file in (sorted(match.rglob("*")) if match.is_dir() else [match])]
    return {file.name: checksum(file) for file in files if file.is_file()}


def _differences(first: Node, node: Node, run: RunFolder) -> Iterator[Finding]:
    def differs(what: str, fix: str) -> Finding:
        return error("node_mismatch", f"{node.name} differs from {first.name}: {what}", fix)

    if not node.sees_run_folder:
        message = f"{node.name} does not share the run folder {run.path} with {first.name}"
        yield error("node_mismatch", message, "set run.dir to a folder on a file system that all nodes share")
    for name, version in node.versions.items():
        if version != first.versions.get(name):
            yield differs(f"it has {name} {version}, not {first.versions.get(name)}", "use one environment everywhere")
    for name, digest in node.data.items():
        if first.data.get(name, digest) != digest:
            yield differs(f"its data file {name} has other contents", "copy the same data to every node")
    if (kinds := [gpu.capability for gpu in node.machine.gpus]) != [gpu.capability for gpu in first.machine.gpus]:
        yield differs(f"its GPUs have capabilities {kinds}", "ask for nodes with the same GPUs")
    for key, change in changes_between(first.config, node.config).items():
        if not key.startswith(("run.", "data.path", "data.eval_path", "data.sources", "recovery.drill")):
            yield differs(change, "give every node the same command")
