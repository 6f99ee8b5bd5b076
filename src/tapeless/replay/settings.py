"""The process's and the thread's settings that decide what a step computes."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import _C

from tapeless.backends import selection
from tapeless.ops.fingerprint import rounding_of
from tapeless.undoing import Undos, undoing

Result = TypeVar("Result")


class _Flag(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]


def _flag(name: str, setter: str = "") -> _Flag:
    return _Flag(getattr(_C, f"_get_{name}"), getattr(_C, f"_set_{setter or name}"))


def _several(get: Callable[[], Any], setter: Callable[..., object]) -> _Flag:
    return _Flag(get, lambda value: setter(*value) if type(value) is tuple else setter(value))


def _precision(backend: str, kind: str) -> _Flag:
    get, setter = _C._get_fp32_precision_getter, _C._set_fp32_precision_setter
    return _Flag(*(functools.partial(each, backend, kind) for each in (get, setter)))


def _older_precision(name: str) -> _Flag:
    """It refuses to be read once the newer settings contradict it, and then it has no say."""
    get, setter = _flag(name)

    def read() -> Any:
        try:
            return get()
        except RuntimeError:
            return None

    return _Flag(read, lambda value: value is None or setter(value))


def _determinism() -> tuple[bool, bool]:
    return _C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()


# Despite their home in torch.backends.cuda, these choose the CPU's kernel too.
_ATTENTION = (
    _flag("flash_sdp_enabled", "sdp_use_flash"),
    _flag("mem_efficient_sdp_enabled", "sdp_use_mem_efficient"),
    _flag("cudnn_sdp_enabled", "sdp_use_cudnn"),
    _flag("math_sdp_enabled", "sdp_use_math"),
)
# Setting one may change those after it.
_FLAGS = {
    "float32": _precision("generic", "all"),
    "cuda": _precision("cuda", "all"),
    "cpu": _precision("mkldnn", "all"),
    "matmul": _older_precision("float32_matmul_precision"),
    "cudnn tf32": _older_precision("cudnn_allow_tf32"),
    **{
        f"{device} {kind}": _precision(backend, kind)
        for device, backend in (("cuda", "cuda"), ("cpu", "mkldnn"))
        for kind in ("matmul", "conv", "rnn")
    },
    **{
        name: _flag(name)
        for name in (
            "cudnn_enabled",
            "cudnn_benchmark",
            "cudnn_deterministic",
            "mkldnn_enabled",
            "nnpack_enabled",
            "cublas_allow_fp16_accumulation",
            "math_sdp_allow_fp16_bf16_reduction",
            "sdp_priority_order",
        )
    },
    **{
        name: _several(*_flag(f"cublas_allow_{name}_reduced_precision_reduction"))
        for name in ("fp16", "bf16")
    },
    "determinism": _several(
        _determinism, lambda mode, warns: _C._set_deterministic_algorithms(mode, warn_only=warns)
    ),
    "fast path": _Flag(
        torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled
    ),
    "dtype": _Flag(torch.get_default_dtype, torch.set_default_dtype),
    "backend": _Flag(selection.requested, selection.request),
}
_GETTERS = [each.get for each in _FLAGS.values()]
_ATTENTION_GETTERS = [each.get for each in _ATTENTION]
_PLACES = {name: index for index, name in enumerate(_FLAGS)}
# TF32 has float16's digits.
_COMPUTED_IN = {"tf32": torch.float16, "bf16": torch.bfloat16}


class Settings(NamedTuple):
    grad_enabled: bool
    autocast: dict[str, tuple[bool, torch.dtype]]
    autocast_cache: bool
    optimises_scripts: bool
    attention_kernels: tuple[bool, ...]
    flags: list[Any]
    function_modes: list[Any]
    """The default device is one."""

    @classmethod
    def for_steps(cls, device: torch.device) -> "Settings":
        """The current settings, as steps on ``device`` are to run under them."""
        kinds = filter(torch.amp.is_autocast_available, {"cpu", device.type})
        # Autocast's weight cache would keep one cast copy per layer alive, and TorchScript would
        # rewrite a function between its first calls, which then save other tensors.
        return cls.current(kinds)._replace(autocast_cache=False, optimises_scripts=False)

    @classmethod
    def current(cls, kinds: Iterable[str]) -> "Settings":
        return cls(
            torch.is_grad_enabled(),
            {
                kind: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
                for kind in kinds
            },
            torch.is_autocast_cache_enabled(),
            _C._get_graph_executor_optimize(),
            tuple(map(operator.call, _ATTENTION_GETTERS)),
            list(map(operator.call, _GETTERS)),
            _function_modes(),
        )

    def apply(self, undos: Undos) -> None:
        current = self.current(self.autocast)
        # Read afresh, since a step that is cut short may leave its own settings behind.
        undos.append(lambda: current._replace_live(self.current(self.autocast)))
        self._replace_live(current)

    def run(self, function: Callable[..., Result], /, *args: Any) -> Result:
        def under_these(undos: Undos) -> Result:
            self.apply(undos)
            return function(*args)

        return undoing(under_these)

    @contextmanager
    def applied(self) -> Iterator[None]:
        undos: Undos = []
        try:
            self.apply(undos)
            yield
        finally:
            for undo in undos:
                undo()

    def coarsest_type(self, device: torch.device, *, convolves: bool) -> torch.dtype:
        """One with as few digits as float32 work on ``device`` may be done in."""
        is_cast, cast_type = self.autocast.get(device.type, (False, None))
        dtypes = [torch.float32, *([cast_type] if is_cast and cast_type else [])]
        for kind in ("matmul", "conv") if convolves else ("matmul",):
            if (place := _PLACES.get(f"{device.type} {kind}")) is not None:
                dtypes.append(_COMPUTED_IN.get(self.flags[place], torch.float32))
        return max(dtypes, key=rounding_of)

    def _replace_live(self, live: "Settings") -> None:
        _C._set_grad_enabled(self.grad_enabled)
        torch.set_autocast_cache_enabled(self.autocast_cache)
        _C._set_graph_executor_optimize(self.optimises_scripts)
        if self.autocast != live.autocast:
            for kind, (enabled, dtype) in self.autocast.items():
                torch.set_autocast_enabled(kind, enabled)
                torch.set_autocast_dtype(kind, dtype)
        if (self.attention_kernels, self.flags) != (live.attention_kernels, live.flags):
            wanted = (*self.attention_kernels, *self.flags)
            for flag, value in zip((*_ATTENTION, *_FLAGS.values()), wanted, strict=True):
                if flag.get() != value:
                    flag.set(value)
        if self.function_modes != live.function_modes:
            for _ in live.function_modes:
                _C._pop_torch_function_stack()
            for mode in self.function_modes:
                _C._push_on_torch_function_stack(mode)


def dispatch_modes() -> set[str]:
    """Their names. A replay does not restore them: most count or log what really runs."""
    count = _C._len_torch_dispatch_stack()
    return {type(_C._get_dispatch_stack_at(index)).__name__ for index in range(count)}


def _function_modes() -> list[Any]:
    return [_C._get_function_stack_at(index) for index in range(_C._len_torch_function_stack())]
