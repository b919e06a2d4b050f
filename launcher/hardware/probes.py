"""Small real computations with known results. Each runs in a throw-away child: see `trials.py`."""

import importlib
import itertools
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

COPY_SIZES = (16, 2**21)
"""Small and large transfers take different paths."""


class WrongResultError(Exception):
    """A device computed or copied something without an error, and it is not what it should be."""


def expect(found: torch.Tensor, wanted: torch.Tensor, what: str, tolerance: float = 0.0) -> None:
    """`tolerance` is a share of the largest wanted value."""
    found = found.detach().cpu().double()
    wanted = wanted.detach().cpu().double()
    wrong = int((~((found - wanted).abs() <= tolerance * wanted.abs().max())).sum())  # A NaN is wrong too.
    if wrong:
        raise WrongResultError(f"{what} gave wrong numbers ({wrong:,} of {wanted.numel():,})")


def kernel(device: str) -> None:
    """A lookup, a product and its gradient. Small whole numbers are exact in every precision and order."""
    torch.manual_seed(0)
    table, right = torch.randint(-2, 3, (2, 64, 64))
    rows = torch.randperm(64)
    for dtype in (torch.float32,) if device == "cpu" else (torch.float32, torch.float16):
        weights = table.to(device, dtype).requires_grad_()
        product = torch.nn.functional.embedding(rows.to(device), weights) @ right.to(device, dtype)
        product.sum().backward()
        assert weights.grad is not None
        expect(product, table[rows] @ right, f"a matrix product in {dtype}")
        expect(weights.grad, right.sum(1).expand(64, 64), f"a gradient in {dtype}")


def copies(devices: list[str]) -> bool:
    """Copies between each pair, both ways. Returns whether any of them went directly from GPU to GPU."""
    direct = False
    for number, (source, target) in enumerate(itertools.permutations(map(torch.device, devices), 2)):
        direct |= source.type == "cuda" and torch.cuda.can_device_access_peer(source, target)
        for size in COPY_SIZES:
            # New content each time: a copy that does nothing would otherwise find the last one's in reused memory.
            sent = torch.arange(size, dtype=torch.int32) + number + 1
            if not torch.equal(arrived := sent.to(source).to(target, copy=True).cpu(), sent):
                expect(arrived, sent, f"a copy from {source} to {target}")
    return direct


def collective(rank: int, devices: list[str], backend: str, folder: str) -> None:
    world = len(devices)
    device = torch.device(devices[rank])
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store = dist.FileStore(str(Path(folder) / "store"), world)  # type: ignore[attr-defined]
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=timedelta(minutes=10))
    base = (torch.arange(2**18) % 251).float()
    sent = (base + rank).to(device)
    summed = (base + rank).to(device)
    dist.broadcast(sent, 0)
    dist.all_reduce(summed)
    expect(sent, base, "a broadcast")
    expect(summed, base * world + sum(range(world)), "an all-reduce")
    # No rank leaves while another still reads from it.
    store.set(f"done-{rank}", "")
    store.wait([f"done-{other}" for other in range(world)])


def quantized_layer(device: str) -> None:
    from ftlaunch.model.internals import import_bitsandbytes  # A second that the other probes need not wait.

    import_bitsandbytes()
    from bitsandbytes.nn import Linear4bit

    torch.manual_seed(0)
    exact = torch.nn.Linear(128, 64, bias=False)
    inputs = torch.randn(8, 128)
    layer = Linear4bit(128, 64, bias=False, compute_dtype=torch.float32, quant_type="nf4")
    layer.load_state_dict(exact.state_dict())
    placed = inputs.to(device, copy=True).requires_grad_()
    outputs = layer.to(device)(placed)
    outputs.sum().backward()
    assert placed.grad is not None
    expect(outputs, exact(inputs), "a 4-bit layer", tolerance=0.25)
    expect(placed.grad, exact.weight.sum(0).expand(8, 128), "a 4-bit layer's gradient", tolerance=0.25)


def optional_kernel(name: str, device: str) -> None:
    module = importlib.import_module(name)
    if name == "flash_attn" and device.startswith("cuda"):  # It imports on GPUs that it cannot use.
        torch.manual_seed(0)
        inputs = torch.randn(3, 1, 32, 2, 64).half()
        wanted = torch.nn.functional.scaled_dot_product_attention(*inputs.float().transpose(2, 3)).transpose(1, 2)
        expect(module.flash_attn_func(*inputs.to(device)), wanted, "FlashAttention", tolerance=0.02)
