"""Common GPUs by name, with their makers' figures: to plan for a machine that is not rented yet, and for its speed."""

import re
from dataclasses import dataclass

from ftlaunch.hardware.builds import PUBLISHED, has_cubin
from ftlaunch.hardware.machine import Gpu, Machine, TorchBuild

PCIE_GB_PER_SECOND = 12
USUAL_GPUS_IN_NODE = 8
MOST_GPUS_IN_NODE = 16
TAKEN_GIB = 0.5
"""What the driver keeps of an idle GPU."""


@dataclass(frozen=True)
class Card:
    name: str
    """Words of the name that the driver gives it."""
    capability: str
    memory_gib: float
    tflops: float
    """Dense 16-bit products, summed in fp32."""
    fp32_tflops: float
    memory_gb_per_second: float
    link_gb_per_second: float = PCIE_GB_PER_SECOND
    """To another GPU, in one direction."""
    network_gb_per_second: float | None = None
    """Of the adapter that each such GPU has in its maker's own servers."""


CARDS = {
    "t4": Card("T4", "7.5", 14.6, 65, 8.1, 320),
    "v100-16gb": Card("V100", "7.0", 15.8, 125, 15.7, 900, 150),
    "v100-32gb": Card("V100", "7.0", 31.7, 125, 15.7, 900, 150),
    "rtx3090": Card("RTX 3090", "8.6", 23.6, 71, 35.6, 936),
    "rtx4090": Card("RTX 4090", "8.9", 23.6, 165, 82.6, 1008),
    "rtx5090": Card("RTX 5090", "12.0", 31.3, 209, 105, 1792),
    "l4": Card("L4", "8.9", 22.0, 121, 30.3, 300),
    "a10": Card("A10", "8.6", 22.0, 125, 31.2, 600),
    "a10g": Card("A10G", "8.6", 22.0, 70, 31.5, 600),
    "a40": Card("A40", "8.6", 44.4, 150, 37.4, 696),
    "a6000": Card("RTX A6000", "8.6", 47.4, 155, 38.7, 768),
    "l40s": Card("L40S", "8.9", 44.4, 362, 91.6, 864),
    "a100-40gb": Card("A100", "8.0", 39.4, 312, 19.5, 1555, 300, 25),
    "a100-80gb": Card("A100", "8.0", 79.2, 312, 19.5, 2039, 300, 25),
    "h100": Card("H100", "9.0", 79.2, 989, 67, 3350, 450, 50),
    "h100-pcie": Card("H100 PCIe", "9.0", 79.2, 756, 51, 2000),
    "h200": Card("H200", "9.0", 139.8, 989, 67, 4800, 450, 50),
    "b200": Card("B200", "10.0", 178.0, 2250, 75, 7700, 900, 50),
}


def card_of(gpu: Gpu) -> Card | None:
    """None for a GPU that is not listed, or is only a part of one that is."""
    name = f" {gpu.name.replace('-', ' ')} "
    alike = [
        card
        for card in CARDS.values()
        if f" {card.name} " in name and abs(card.memory_gib - gpu.memory_gib) < 0.15 * card.memory_gib
    ]
    return max(alike, key=lambda card: len(card.name), default=None)


def machine_named(name: str) -> Machine | None:
    """A usual Linux machine with such GPUs, as in `h100` or `2xrtx4090`; or several, as in `4x8xh100` or `32xh100`."""
    match = re.fullmatch(r"(?:(?:([1-9]\d{0,2})x)?([1-9]\d{0,3})x)?(.+)", name.lower())
    if not match or match[3] not in CARDS:
        return None
    nodes = int(match[1] or 1)
    count = int(match[2] or 1)
    if not match[1] and count % USUAL_GPUS_IN_NODE == 0:
        nodes = count // USUAL_GPUS_IN_NODE
        count = USUAL_GPUS_IN_NODE
    if count > MOST_GPUS_IN_NODE:
        return None
    card = CARDS[match[3]]
    builds = (
        TorchBuild(version="2.13.0", cuda=cuda, arch_list=[f"sm_{code}" for code in codes["x86_64"]], nccl=True)
        for cuda, codes in reversed(PUBLISHED.items())
    )
    free = round(card.memory_gib - TAKEN_GIB, 1)
    has_peer_copies = count > 1 and not re.fullmatch(r"RTX \d+", card.name)  # GeForce cards have none.
    return Machine(
        os="linux",
        nodes=nodes,
        network_gb_per_second=card.network_gb_per_second and count * card.network_gb_per_second,
        host_memory_gib=count * max(32, round(2 * card.memory_gib)),
        cores=count * 8,
        driver_cuda=max(PUBLISHED),
        torch=next(build for build in builds if has_cubin(build.arch_list, card.capability)),
        peer_to_peer="ok" if has_peer_copies else "absent",
        gpus=[Gpu(name=card.name, capability=card.capability, memory_gib=card.memory_gib, free_gib=free)] * count,
    )
