"""The torch functions that may be compiled, and a watch on those that a policy calls."""

import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus
from torch.overrides import TorchFunctionMode

from vecenv._compile.flat import RANDOM_FUNCTIONS

_OPERATORS = """
    T abs acos adaptive_avg_pool1d adaptive_avg_pool2d adaptive_max_pool2d add addcmul addmm all
    amax amin and any arange argmax argmin argsort as_tensor asin atan atleast_2d avg_pool1d
    avg_pool2d batch_norm bitwise_not bmm bool broadcast_tensors broadcast_to bucketize byte cat
    ceil celu char chunk clamp clamp_max clamp_min clip clone concat concatenate contiguous conv1d
    conv2d conv3d conv_transpose2d cos cosine_similarity cpu cumsum detach div double dropout
    dropout2d einsum elu embedding empty empty_like eq erf exp expand expand_as eye fill flatten
    flip float floor full full_like gather ge gelu getitem glu greater group_norm gru gru_cell gt
    hardshrink hardsigmoid hardswish hardtanh hstack index_select instance_norm int interpolate
    invert isfinite isinf isnan layer_norm le leaky_relu lerp linalg_norm linalg_vector_norm linear
    linspace log log10 log1p log2 log_softmax logical_and logical_not logical_or logical_xor logit
    logsumexp long lstm lstm_cell lt masked_fill matmul max max_pool1d max_pool2d maximum mean min
    minimum mish mm mul multi_head_attention_forward multiply mv nan_to_num narrow ne neg
    negative new new_empty new_full new_ones new_tensor new_zeros norm normalize one_hot ones
    ones_like or outer pad permute pixel_shuffle pow prelu prod rdiv reciprocal relu relu6 remainder
    repeat repeat_interleave reshape reshape_as rnn_tanh rnn_tanh_cell roll round rpow rsqrt rsub
    scaled_dot_product_attention scatter scatter_add select selu setitem short sigmoid sign silu sin
    softmax softmin softplus softsign sort special_expit split sqrt square squeeze stack std sub sum
    swapaxes t tan tanh tensor tile to topk transpose tril triu true_divide type type_as unbind
    unflatten unfold unsqueeze var var_mean view view_as where xor zero zeros zeros_like
"""
OPERATORS = frozenset(_OPERATORS.split())
"""tests/test_compile_operators.py shows that each agrees with torch, and fails for one it lacks."""
_ELEMENTWISE = frozenset(
    {"add", "sub", "rsub", "mul", "multiply", "div", "rdiv", "true_divide", "pow", "rpow", "lerp"}
    | {"floordiv", "remainder", "max", "maximum", "min", "minimum", "clamp", "clip", "clamp_max"}
    | {"clamp_min", "eq", "ne", "ge", "gt", "le", "lt", "and", "or", "xor", "where", "masked_fill"}
    | {"fill", "full", "normal", "setitem", "broadcast_tensors", "to", "type_as", "expand_as"}
)
"""These keep a tensor of one number in the trace. Other functions may freeze it as an option."""
_REWRITES: dict[str, Callable[..., Tensor]] = {
    "__floordiv__": lambda x, y: torch.div(x, y, rounding_mode="floor"),
    "floor_divide": lambda x, y: torch.div(x, y, rounding_mode="floor"),
    "tanh": lambda x: x.tanh().clamp(-1, 1),
    "sigmoid": lambda x: x.sigmoid().clamp(0, 1),
    "movedim": lambda x, *axes: x.movedim(*(np.mod(each, x.ndim).tolist() for each in axes)),
    "log_sigmoid": lambda x: -softplus(-x),
    "binary_cross_entropy_with_logits": lambda x, y, **options: _cross_entropy(x, y, **options),
}
"""The exporter's own forms of these round wrongly, overflow, or fail on a negative axis."""
_METADATA = frozenset(
    {"shape", "size", "dim", "ndim", "ndimension", "numel", "dtype", "device", "layout"}
    | {"requires_grad", "set_grad_enabled", "cudnn_is_acceptable", "has_names"}
)
_CONVERSIONS = frozenset(
    {"__bool__", "__int__", "__index__", "__float__", "__complex__", "__len__", "__iter__"}
    | {"__contains__", "__array__", "__format__", "__repr__", "item", "tolist", "numpy"}
    | {"allclose", "equal", "is_nonzero"}
)
_ALIASES = {"iand": "and", "ior": "or", "ixor": "xor", "ipow": "pow"}
_TORCH = os.path.dirname(torch.__file__) + os.sep
_PASSING_ON = (f"{_TORCH}overrides.py", f"{_TORCH}_tensor.py")
_VALIDATION = (f"{_TORCH}distributions/distribution.py", f"{_TORCH}distributions/constraints.py")


def name_of(func: Any) -> str:
    """The same for a function, its method, its in-place form and its operator."""
    name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
    return _ALIASES.get(name := name.strip("_"), name)


class WatchOperators(TorchFunctionMode):
    """Notes what a trace cannot hold. It raises nothing in the call, which might catch that.

    Only while `tracing` is a size a tensor, so only then is it seen to become a Python value. The
    operators are judged in a plain call, where arithmetic on sizes is not among them.
    """

    def __init__(self, tracing: bool) -> None:
        super().__init__()
        self._tracing = tracing
        self._faults: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        caller = next(f for f in _callers() if f.f_code.co_filename not in _PASSING_ON)
        # On sizes, torch's own layers only check their arguments. On values, its distributions do.
        if not caller.f_code.co_filename.startswith(_TORCH if self._tracing else _VALIDATION):
            self._judge(func, args, kwargs or {})
        if self._tracing:
            func = _REWRITES.get(func.__name__, func)
        return func(*args, **kwargs or {})

    def raise_fault(self) -> None:
        if self._faults:
            raise ValueError(self._faults[0])

    def _judge(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        name, arguments = name_of(func), [*args, *kwargs.values()]
        if func.__name__ in _CONVERSIONS or _reads_values(name, arguments, self._tracing):
            fault = "takes a tensor or its size into Python, as `if`, len() and item() do"
        elif self._tracing or name in _METADATA or name.startswith("is_"):
            return
        elif kwargs.get("out") is not None:
            fault = f"calls {name} with out=, which ONNX Runtime is not known to follow"
        elif name in OPERATORS or func.__name__ in RANDOM_FUNCTIONS | _REWRITES:
            return
        else:
            fault = f"calls {name}, on which ONNX Runtime is not known to agree with torch"
        caller = next(f for f in _callers() if not f.f_code.co_filename.startswith(_TORCH))
        self._faults.append(f"{caller.f_code.co_filename}, line {caller.f_lineno}, {fault}")


def _cross_entropy(logits: Tensor, target: Tensor, reduction: str, **weights: Any) -> Tensor:
    if reduction != "none" or any(each is not None for each in weights.values()):
        raise ValueError("it calls binary_cross_entropy_with_logits with weights or a reduction")
    return (1 - target) * softplus(logits) + target * softplus(-logits)


def _reads_values(name: str, arguments: list[Any], tracing: bool) -> bool:
    """Whether torch reads numbers out of tensors, as in `tensor([x.max()])` or `roll(x, shift)`."""
    if name == "tensor" or (name == "as_tensor" and not isinstance(arguments[0], Tensor)):
        return any(True for _ in _tensors_in(arguments))
    if name in ("new", "new_tensor"):
        return any(True for _ in _tensors_in(arguments[1:]))
    options = [x for x in arguments[1:] if not (name in _ELEMENTWISE and isinstance(x, Tensor))]
    return not tracing and any(tensor.ndim == 0 for tensor in _tensors_in(options))


def _tensors_in(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals is not globals():
            yield frame
        frame = frame.f_back
