"""Writes and reads safetensors files in pieces. The library's own calls hold whole files or tensors on the host."""

import json
import math
import os
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate, chain
from pathlib import Path

import torch
import xxhash
from torch import Tensor

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
HEADER_SIZE = struct.Struct("<Q")
PIECE_BYTES = 2**26


def _laid_out(tensors: Mapping[str, Tensor]) -> list[tuple[str, Tensor, slice]]:
    """Gives each tensor its bytes. The widest types go first, which keeps all of them aligned."""
    ordered = sorted(tensors.items(), key=lambda item: (-item[1].element_size(), item[0]))
    ends = accumulate(tensor.nbytes for _, tensor in ordered)
    return [(name, tensor, slice(end - tensor.nbytes, end)) for (name, tensor), end in zip(ordered, ends, strict=True)]


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    if tensor.numel():
        yield from tensor.reshape(-1).view(torch.uint8).split(PIECE_BYTES)


def size_of(tensors: Mapping[str, Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def host_block(size: int) -> Tensor:
    """One block, which goes back to the system at once when it is dropped. Its first use costs far more than a copy."""
    return torch.zeros(size, dtype=torch.uint8)


def host_copy(tensors: Mapping[str, Tensor], block: Tensor | None = None) -> dict[str, Tensor]:
    if block is None or len(block) < size_of(tensors):
        block = torch.empty(size_of(tensors), dtype=torch.uint8)
    return {
        name: block[span].view(tensor.dtype).view(tensor.shape).copy_(tensor)
        for name, tensor, span in _laid_out(tensors)
    }


def write_file(path: Path, tensors: Mapping[str, Tensor], on_progress: Callable[[], None]) -> str:
    """Returns the file's checksum once it is on disk. Flushing piece by piece keeps a slow disk from falling silent."""
    layout = _laid_out(tensors)
    codes = {dtype: code for code, dtype in DTYPES.items()}
    entries = {
        name: {"dtype": codes[tensor.dtype], "shape": tensor.shape, "data_offsets": [span.start, span.stop]}
        for name, tensor, span in layout
    }
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    body = (piece.cpu().numpy().data for _, tensor, _ in layout for piece in _pieces(tensor))
    digest = xxhash.xxh3_128()
    flushed = 0
    with path.open("wb") as file:
        for data in chain([memoryview(HEADER_SIZE.pack(len(header)) + header)], body):
            file.write(data)
            digest.update(data)
            if file.tell() - flushed >= PIECE_BYTES:
                os.fsync(file.fileno())
                flushed = file.tell()
                on_progress()
        file.flush()
        os.fsync(file.fileno())
    return digest.hexdigest()


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def read_into(self, target: Tensor, first_row: int = 0) -> None:
        """Fills a contiguous tensor, on any device, with as many rows as it has."""
        with self.path.open("rb") as file:
            file.seek(self.offset + first_row * math.prod(self.shape[1:]) * self.dtype.itemsize)
            for piece in target.view(-1).split(PIECE_BYTES // self.dtype.itemsize) if target.numel() else ():
                data = torch.empty(len(piece) * self.dtype.itemsize, dtype=torch.uint8)
                if file.readinto(data.numpy().data) < len(data):
                    raise ValueError(f"{self.path} is cut short")
                piece.copy_(data.view(self.dtype))


def stored_tensors(path: Path) -> dict[str, StoredTensor]:
    with path.open("rb") as file:
        header = json.loads(file.read(HEADER_SIZE.unpack(file.read(HEADER_SIZE.size))[0]))
        header.pop("__metadata__", None)
        return {
            name: StoredTensor(path, file.tell() + each["data_offsets"][0], DTYPES[each["dtype"]], tuple(each["shape"]))
            for name, each in header.items()
        }
