"""Runs every CUDA kernel as the CPU's, on the same memory. Tensors stay real `cuda` tensors."""

import ctypes
import os
import sys
import warnings
from functools import partial

import simulated_graphs as graphs
import torch
from simulated_differences import DIFFERENT, check_determinism, waits_for_device

CPU = torch.device("cpu")
DEVICE_SIDE_ASSERT = 710
# torch's own CUDA code for these launches no kernel.
NATIVE = {
    *("empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream", "is_pinned", "_pin_memory"),
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "_efficientzerotensor"),
    *("_fused_sdp_choice", "_has_compatible_shallow_copy_type"),
}
TAKE_CPU_INDICES = {"index", "_index_put_impl_", "index_put_", "index_put"}
LOOK_UP = {"index_select", "gather", "index", "nll_loss_forward"}
driver = ctypes.CDLL("libcuda.so.1")
libraries = []  # A library's kernels last as long as it does.


def on_host(value):
    """A CPU view of a `cuda` tensor, or of each one in a list."""
    if isinstance(value, torch.Tensor):
        if not value.is_cuda:
            return value
        storage = value.untyped_storage()
        alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
        return torch.empty(0, dtype=value.dtype, device=CPU).set_(
            alias, value.storage_offset(), value.shape, value.stride()
        )
    if isinstance(value, list | tuple):
        return [on_host(each) for each in value]
    if isinstance(value, torch.Generator) and value.device.type == "cuda":
        return None  # `torch.manual_seed` seeds the CPU's too.
    return CPU if isinstance(value, torch.device) else value


def on_device(value, device, originals):
    """`originals` has the arguments that were written to, by the id of their CPU views."""
    if isinstance(value, list | tuple):
        return type(value)(on_device(each, device, originals) for each in value)
    if not isinstance(value, torch.Tensor):
        return value
    if id(value) in originals:
        return originals[id(value)]
    value = value.contiguous() if 0 in value.stride() else value
    result = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device)
    on_host(result).copy_(value)
    return result


def tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def check_devices(name, tensors, device):
    for tensor in tensors:
        is_index = name in TAKE_CPU_INDICES and tensor is not tensors[0] and not tensor.is_floating_point()
        may_be_on_host = tensor.ndim == 0 or is_index or getattr(tensor, "is_paged", False)
        if tensor.device != device and (tensor.is_cuda or not may_be_on_host):
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{device} and {tensor.device}! (in {name})"
            )


def raise_launch_error():
    """Launches one of torch's real kernels, so that torch's own check finds the driver's error and raises it."""
    torch.cuda._sleep(0)
    raise AssertionError("the driver had no error to report")


def device_side_assert():
    place = "Indexing.cu: indexSelectLargeIndex: block: [0,0,0], thread: [0,0,0]"
    print(f"{place} Assertion `srcIndex < srcSelectDimSize` failed.", file=sys.stderr)
    driver.sim_poison(DEVICE_SIDE_ASSERT)
    raise_launch_error()


def copy_between_gpus(target, source, _non_blocking=False):
    sent = source.to(target.dtype).expand_as(target).contiguous()
    arrived = torch.empty_like(sent)
    to, start, size = (
        ctypes.c_void_p(arrived.data_ptr()),
        ctypes.c_void_p(sent.data_ptr()),
        ctypes.c_size_t(sent.nbytes),
    )
    driver.cudaMemcpyPeerAsync(to, 0, start, 0, size, None)
    return target.copy_(arrived)


class HostKernel:
    def __init__(self, operator):
        schema = operator._schema
        self.name = schema.name.partition("::")[2]
        self.compute = partial(DIFFERENT[self.name], operator) if self.name in DIFFERENT else operator
        self.written = [
            (place, argument.name)
            for place, argument in enumerate(schema.arguments)
            if argument.alias_info and argument.alias_info.is_write
        ]
        self.returns_argument = bool(self.written and len(schema.returns) == 1 and schema.returns[0].alias_info)

    def __call__(self, *arguments, **options):
        with (
            torch._C._DisableTorchDispatch(),
            torch._C.DisableTorchFunction(),
            torch._C._DisableAutocast(),
            torch._C._AutoDispatchBelowADInplaceOrView(),
        ):
            return self.launch(arguments, options)

    def launch(self, arguments, options):
        tensors, compute = list(tensors_in([*arguments, *options.values()])), self.compute
        device = next((tensor.device for tensor in tensors if tensor.is_cuda), None) or options["device"]
        if self.name != "copy_":
            check_devices(self.name, tensors, device)
            check_determinism(self.name, tensors)
        elif all(tensor.is_cuda for tensor in tensors) and tensors[0].device != tensors[1].device:
            compute = copy_between_gpus
        is_captured = graphs.is_capturing()
        graphs.counts["launches"] += not is_captured
        if waits_for_device(self.name, arguments, options):
            wait(is_captured)
        if driver.sim_launch(self.name.encode(), torch.cuda.current_device() if device.index is None else device.index):
            raise_launch_error()

        views, named_views = on_host(arguments), {name: on_host(value) for name, value in options.items()}
        outputs = []  # Each argument that is written to, with its view.
        for place, name in self.written:
            if name in options:
                if isinstance(options[name], torch.Tensor) and not options[name].numel():
                    named_views[name] = torch.empty(0, dtype=options[name].dtype, device=CPU)  # A view cannot grow.
                outputs.append((options[name], named_views[name]))
            elif place < len(arguments):
                outputs.append((arguments[place], views[place]))
        if is_captured:
            graphs.remember([view for _, view in outputs])
        try:
            result = compute(*views, **named_views)
        except (IndexError, RuntimeError) as error:
            if self.name in LOOK_UP and any(words in str(error) for words in ("out of range in", "out of bounds")):
                device_side_assert()
            raise
        for output, view in outputs:
            if isinstance(output, torch.Tensor) and output.shape != view.shape:
                on_host(output.resize_(view.shape)).copy_(view)
        if self.returns_argument:
            result = outputs[0][0]
        else:
            result = on_device(result, device, {id(view): output for output, view in outputs})
        if is_captured:
            graphs.record(partial(run_again, partial(compute, *views, **named_views), on_host(result)))
        return result


def wait(is_captured):
    graphs.counts["waits"] += 1
    if is_captured:
        graphs.refuse_wait()
    if torch._C._cuda_get_sync_debug_mode() == 2:
        raise RuntimeError("called a synchronizing CUDA operation")
    if torch._C._cuda_get_sync_debug_mode():
        warnings.warn("called a synchronizing CUDA operation", stacklevel=4)


def run_again(compute, places):
    """Replays a kernel, and puts its results where they were in the capture."""
    for place, value in zip(tensors_in([places]), tensors_in([compute()]), strict=True):
        if place.data_ptr() != value.data_ptr():
            place.copy_(value)


def replace_kernels(namespace):
    libraries.append(library := torch.library.Library(namespace, "IMPL"))
    with warnings.catch_warnings(action="ignore"):
        for full_name in torch._C._dispatch_get_all_op_names():
            space, _, overload_name = full_name.partition("::")
            name, _, overload = overload_name.partition(".")
            if space != namespace or name in NATIVE:
                continue
            if overload_name == "copy_" or torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CUDA"):
                operator = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
                library.impl(overload_name, HostKernel(operator), "CUDA", allow_override=True)


def is_like_windows():
    """Asked at each use: a fork of this process may be given another machine."""
    return os.environ.get("SIM_WINDOWS") == "1"


def take_over_torch():
    replace_kernels("aten")
    torch.backends.cudnn.enabled = False  # The CPU has torch's own convolutions, and not cuDNN's.
    architectures = torch._C._cuda_getArchFlags
    torch._C._cuda_getArchFlags = lambda: f"sm_70 {architectures()}" if is_like_windows() else architectures()
    torch.distributed.is_nccl_available = lambda: not is_like_windows()
    torch.cuda._lazy_call(lambda: is_like_windows() and torch.backends.cuda.enable_flash_sdp(False))


def take_over_bitsandbytes():
    replace_kernels("bitsandbytes")
    sys.modules["bitsandbytes.functional"].fill = torch.Tensor.fill_  # Paged memory is filled past the dispatcher.
