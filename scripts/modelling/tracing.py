"""Runs CUDA code without memory or kernels, and lists what it would launch.

Tensors are real `cuda` tensors whose storage points nowhere, so the libraries take the paths that they take on a GPU.
They have no values: whatever the host asks of one is true or 1. So every proof passes, and every mask selects all.
"""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from triton.runtime.jit import KernelInterface

from ftlaunch.common.patching import replaced
from ftlaunch.compute import compiling
from modelling.costs import OTHER, TRITON_SECONDS, Launch, operator_launch, size_of, tensors_in, triton_launch

NOWHERE = 2**46
ONLY_METADATA = {"_unsafe_view", "set_", "is_pinned", "_fused_sdp_choice", "_has_compatible_shallow_copy_type"}
ONLY_ALLOCATE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
COMPILED_READS = {"_weighted_gate_backward": 2}
"""Inductor makes two kernels of it, each of which reads the arguments."""


class Trace(TorchDispatchMode):
    def __init__(self, example_tokens: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.launches: list[Launch] = []
        self.peak_bytes = 0
        self._live_bytes = 0
        self._next_address = NOWHERE
        self._example_tokens = example_tokens
        self._layouts: dict[str, Any] = {}

    def start_over(self) -> None:
        self.launches = []
        self.peak_bytes = self._live_bytes

    @contextmanager
    def running(self) -> Iterator[None]:
        def launcher(kernel: Any, _grid: Any) -> Any:
            return partial(self._launch_triton, kernel)

        with self, replaced(KernelInterface, "__getitem__", launcher):
            yield

    @contextmanager
    def compiled(self) -> Iterator[None]:
        """Counts each of ftlaunch's compilable functions as one launch, as `tests/gpu/test_compiled.py` finds."""
        with ExitStack() as stack:
            for each in compiling._ALL:
                stack.enter_context(replaced(each, "run", partial(self._launch_compiled, each.eager)))
            yield

    def _launch_compiled(self, function: Any, *arguments: Any) -> Any:
        before = len(self.launches)
        results = function(*arguments)
        moved = COMPILED_READS.get(function.__name__, 1) * size_of(arguments) + size_of(results)
        self.launches[before:] = [Launch(function.__name__, OTHER, 0, moved, TRITON_SECONDS)]
        return results

    def _launch_triton(self, kernel: Any, *arguments: Any, **options: Any) -> None:
        given = dict(zip(kernel.arg_names, arguments, strict=False)) | options
        while hasattr(kernel, "fn"):
            kernel = kernel.fn
        self.launches.append(triton_launch(kernel.__name__, given))

    def __torch_dispatch__(self, operator: Any, _types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        schema = operator._schema
        name = schema.name.partition("::")[2]
        is_from_gpu = any(each.is_cuda for each in tensors_in(arguments))
        target = options.get("device")
        is_on_gpu = is_from_gpu if target is None else torch.device(target).type == "cuda"
        only_metadata = operator.is_view or name in ONLY_METADATA or torch.Tag.inplace_view in operator.tags
        if only_metadata or not (is_from_gpu or is_on_gpu):
            return operator(*arguments, **options)
        given = dict(zip((each.name for each in schema.arguments), arguments, strict=False)) | options
        written = [each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write]
        written = [each for each in written if each in given]
        if written:
            results = given[written[0]] if schema.returns else None
        else:
            results = self._results(operator, name, arguments, options, is_on_gpu)
        if name not in ONLY_ALLOCATE and (size_of(results, arguments) or name == "_local_scalar_dense"):
            self.launches.append(operator_launch(name, given, written, results, self._example_tokens))
        return results

    def _results(self, operator: Any, name: str, arguments: Any, options: dict[str, Any], is_on_gpu: bool) -> Any:
        first = arguments[0] if arguments else None
        if name == "equal":
            return True
        if name == "_local_scalar_dense":
            return torch.ones((), dtype=arguments[0].dtype, device="cpu").item()
        if name == "nonzero":
            return self._hollow(torch.empty(arguments[0].numel(), arguments[0].ndim, dtype=torch.long, device="meta"))
        if name == "index" and (mask := arguments[1][0]) is not None and mask.dtype == torch.bool:
            return self._hollow(_on_meta(arguments[0]).flatten(0, mask.ndim - 1).contiguous())
        if name == "masked_select" and first is not None:
            return self._hollow(_on_meta(first).flatten().contiguous())
        key = str((operator, tree_map_only(Tensor, _layout, (arguments, options))))
        if key not in self._layouts:
            meta_arguments, meta_options = tree_map_only(Tensor, _on_meta, (arguments, options))
            if "device" in options:
                meta_options |= {"device": "meta"}
            self._layouts[key] = operator(*meta_arguments, **meta_options)
        return tree_map_only(Tensor, self._hollow if is_on_gpu else _ones_on_host, self._layouts[key])

    def _hollow(self, like: Tensor) -> Tensor:
        size = like.element_size() * (
            1 + sum((n - 1) * step for n, step in zip(like.shape, like.stride(), strict=True))
        )
        size = size if like.numel() else 0
        storage = torch._C._construct_storage_from_data_pointer(self._next_address, torch.device("cuda", 0), size)
        self._next_address += size + 512 - size % 512
        self._count(size)
        weakref.finalize(storage, self._count, -size)
        return torch.empty(0, dtype=like.dtype, device="cuda").set_(storage, 0, like.shape, like.stride())

    def _count(self, size: int) -> None:
        self._live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)


def _layout(tensor: Tensor) -> str:
    return f"{tensor.dtype}{tensor.shape}{tensor.stride()}"


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _ones_on_host(like: Tensor) -> Tensor:
    return torch.ones(like.shape, dtype=like.dtype, device="cpu")
