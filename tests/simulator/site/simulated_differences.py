"""Where a CUDA kernel is more than the CPU's. Each function takes the operator, then its arguments as CPU tensors."""

import os
import warnings
from functools import partial
from itertools import pairwise

import torch

aten = torch.ops.aten
HALVES = (torch.float16, torch.bfloat16)
# From the documentation of `torch.use_deterministic_algorithms`.
NEVER_DETERMINISTIC = {
    *("avg_pool3d_backward", "_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward"),
    *("adaptive_max_pool2d_backward", "grid_sampler_2d_backward", "_ctc_loss_backward", "nll_loss2d_forward"),
    *("upsample_linear1d_backward", "upsample_bicubic2d_backward", "upsample_trilinear3d_backward", "put_"),
}


def check_determinism(name, tensors):
    is_racing = name in NEVER_DETERMINISTIC or (name == "histc" and tensors[0].is_floating_point())
    if is_racing and torch.are_deterministic_algorithms_enabled():
        message = f"{name}_cuda does not have a deterministic implementation, but you set 'torch.use_deterministic_algorithms(True)'."  # noqa: E501
        if not torch.is_deterministic_algorithms_warn_only_enabled():
            raise RuntimeError(message)
        warnings.warn(message, stacklevel=1)


def order_of_additions(count):
    """Atomic additions arrive in any order, unless determinism is on in its strict form."""
    if torch.get_deterministic_debug_mode() == 2:
        return torch.arange(count)
    return torch.randperm(count, generator=torch.Generator().manual_seed(int.from_bytes(os.urandom(7))))


def index_add(operator, tensor, dimension, index, source, **options):
    order = order_of_additions(len(index))
    return operator(tensor, dimension, index[order], source.index_select(dimension, order), **options)


def product(operator, *arguments, out=None, **options):
    """Tensor cores multiply 16-bit numbers and add in fp32. A CPU's own 16-bit products are very slow, too."""
    tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
    dtype = tensors[0].dtype
    has_out_dtype = isinstance(arguments[-1], torch.dtype)  # Only CUDA has those forms.
    if not has_out_dtype and (dtype not in HALVES or any(each.dtype != dtype for each in tensors)):
        return operator(*arguments, **options, **({} if out is None else {"out": out}))
    name = operator.__name__.partition(".")[0]
    result = getattr(aten, name.removesuffix("_"))(*(each.float() for each in tensors), **options)
    target = tensors[0] if name.endswith("_") else out
    if target is None:
        return result.to(arguments[-1] if has_out_dtype else dtype)
    return (target if target.shape == result.shape else target.resize_(result.shape)).copy_(result)


def softmax(operator, scores, dimension, half_to_float, **options):
    return operator(scores.float() if half_to_float else scores, dimension, False, **options)


def softmax_backward(operator, upstream, output, dimension, input_dtype, **options):
    gradient = operator(upstream, output, dimension, output.dtype, **options)
    return gradient if options else gradient.to(input_dtype)


def histogram(operator, values, *arguments, **options):
    """Only CUDA's takes whole numbers."""
    return operator(values.float(), *arguments, **options).to(values.dtype)


def for_each_head(states, query):
    return states.float().repeat_interleave(query.shape[1] // states.shape[1], 1)


def attention_weights(query, key, bias, dropout, seed, is_causal, scale):
    """The probabilities, and what dropout multiplies them by."""
    scores = query.float() @ for_each_head(key, query).mT * (scale or query.shape[-1] ** -0.5)
    if bias is not None:
        scores += bias
    if is_causal:
        scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    probabilities = scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)
    if not dropout:
        return probabilities, 1
    draws = torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(seed)))
    return probabilities, (draws >= dropout) / (1 - dropout)


def with_names(function, operator, *arguments, **options):
    """The three fused kernels differ in their signatures, but hardly in their arguments' names."""
    values = {argument.name: argument.default_value for argument in operator._schema.arguments}
    return function(operator, **values | dict(zip(values, arguments, strict=False)) | options)


def attention(operator, query, key, value, dropout_p, is_causal, scale, attn_bias=None, **_):
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError("Expected query, key, and value to have the same dtype, but got different ones")
    seed = torch.randint(2**62, ()) if dropout_p else torch.tensor(0)
    probabilities, kept = attention_weights(query, key, attn_bias, dropout_p, seed, is_causal, scale)
    output = ((probabilities * kept) @ for_each_head(value, query)).to(query.dtype)
    # The backward pass computes everything again, so of the other results it needs only the seed.
    others = [0 if "int" in str(each.type).lower() else seed for each in operator._schema.returns[1:]]
    return output.transpose(1, 2).contiguous().transpose(1, 2), *others


def attention_backward(operator, query, key, value, dropout_p, is_causal, scale, philox_seed, attn_bias=None, **rest):
    upstream = rest.get("grad_out", rest.get("grad_out_")).float()
    probabilities, kept = attention_weights(query, key, attn_bias, dropout_p, philox_seed, is_causal, scale)
    to_probabilities = upstream @ for_each_head(value, query).mT * kept
    to_scores = probabilities * (to_probabilities - (to_probabilities * probabilities).sum(-1, keepdim=True))
    scaled, order = to_scores * (scale or query.shape[-1] ** -0.5), order_of_additions(key.shape[2])
    to_query = scaled[..., order] @ for_each_head(key, query)[:, :, order]
    to_key, to_value = (
        gradient.unflatten(1, (key.shape[1], -1)).sum(2)
        for gradient in (scaled.mT @ query.float(), (probabilities * kept).mT @ upstream)
    )
    gradients = [each.to(query.dtype) for each in (to_query, to_key, to_value)]
    if "grad_input_mask" in rest:
        gradients.append(to_scores.to(query.dtype) if rest["grad_input_mask"][3] else None)
    return tuple(gradients)


def variable_length(query, key, value, cum_seq_q, cum_seq_k, scale, is_causal, **rest):
    """FlashAttention on (tokens, heads, width). Its causal mask ends at the last query and the last key."""
    if not (query.dtype == key.dtype == value.dtype in HALVES and cum_seq_q.dtype == cum_seq_k.dtype == torch.int32):
        raise RuntimeError("FlashAttention only supports fp16 and bf16 data type, and int32 sequence lengths")
    for (a, b), (c, d) in zip(pairwise(cum_seq_q.tolist()), pairwise(cum_seq_k.tolist()), strict=True):
        behind = torch.arange(a - b, 0)[:, None] - torch.arange(c - d, 0)
        left, right = rest["window_size_left"], 0 if is_causal else rest["window_size_right"]
        hidden = (behind > left) & (left >= 0) | (-behind > right) & (right >= 0)
        states = [each.transpose(0, 1)[None] for each in (query[a:b], key[c:d], value[c:d])]
        yield slice(a, b), slice(c, d), states, {"attn_bias": torch.where(hidden, -torch.inf, 0), "scale": scale}


def flash_forward(operator, **arguments):
    if torch.cuda.get_device_capability() < (8, 0) or os.environ.get("SIM_WINDOWS") == "1":
        raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
    output = torch.empty_like(arguments["query"])
    for queries, _, states, options in variable_length(**arguments):
        output[queries] = attention(operator, *states, 0.0, False, **options)[0][0].transpose(0, 1)
    return output, *(torch.zeros(output.shape[1::-1]) for _ in range(4))


def flash_backward(operator, grad_out, **arguments):
    gradients = [torch.empty_like(arguments[name]) for name in ("query", "key", "value")]
    for queries, keys, states, options in variable_length(**arguments):
        upstream = grad_out[queries].transpose(0, 1)[None]
        parts = attention_backward(operator, *states, 0.0, False, philox_seed=0, grad_out=upstream, **options)
        for gradient, places, part in zip(gradients, (queries, keys, keys), parts, strict=True):
            gradient[places] = part[0].transpose(0, 1)
    return tuple(gradients)


def rms_norm(_operator, x, _shape, weight, epsilon):
    inverse = (x.float().square().mean(-1, keepdim=True) + (epsilon or torch.finfo(x.dtype).eps)).rsqrt()
    return (x * inverse * (1 if weight is None else weight)).to(x.dtype), inverse


def rms_norm_backward(_operator, upstream, x, _shape, inverse, weight, wanted):
    normalized, gradient = x * inverse, upstream.float() * (1 if weight is None else weight)
    to_x = (gradient - normalized * (gradient * normalized).mean(-1, keepdim=True)) * inverse
    return to_x.to(x.dtype), (upstream * normalized).sum_to_size(weight.shape).to(weight.dtype) if wanted[1] else None


def waits_for_device(name, arguments, options):
    """Whether the host must wait: for a value, for a result's size, or for a copy without pinned memory."""
    if name == "copy_":
        on_host = [each for each in arguments[:2] if not each.is_cuda]
        return bool(on_host) and not (any(arguments[2:]) and on_host[0].is_pinned())
    if name in ("index", "_index_put_impl_"):
        return any(each is not None and each.dtype == torch.bool for each in arguments[1])
    return name in READS_ON_HOST or (name == "repeat_interleave" and options.get("output_size") is None)


READS_ON_HOST = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive"),
}
FUSED_ATTENTION = [f"_scaled_dot_product_{kernel}_attention" for kernel in ("flash", "efficient", "cudnn")]
DIFFERENT = {
    **dict.fromkeys(("mm", "bmm", "addmm", "addmm_", "baddbmm"), product),
    **dict.fromkeys(("index_add", "index_add_"), index_add),
    **dict.fromkeys(("_softmax", "_log_softmax"), softmax),
    **dict.fromkeys(("_softmax_backward_data", "_log_softmax_backward_data"), softmax_backward),
    "histc": histogram,
    "_flash_attention_forward": partial(with_names, flash_forward),
    "_flash_attention_backward": partial(with_names, flash_backward),
    "_fused_rms_norm": rms_norm,
    "_fused_rms_norm_backward": rms_norm_backward,
    **{name: partial(with_names, attention) for name in FUSED_ATTENTION},
    **{f"{name}_backward": partial(with_names, attention_backward) for name in FUSED_ATTENTION},
}
