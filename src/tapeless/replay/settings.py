"""The process's and the thread's settings that decide what a step computes."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch

from tapeless import torch_private
from tapeless.backends import selection
from tapeless.ops.fingerprint import rounding_of
from tapeless.undoing import Undos, undoing

Result = TypeVar("Result")


class _Flag(NamedTuple):
    get: Callable[..., Any]
    set: Callable[..., object]


def _flag(name: str, setter: str = "") -> _Flag:
    """One that a torch has dropped is left alone. Verification still finds any effect of it."""
    return _Flag(*torch_private.switch(name, setter or name) or (_nothing, _nothing))


def _nothing(*_: object) -> None:
    return None


def _several(get: Callable[[], Any], setter: Callable[..., object]) -> _Flag:
    return _Flag(get, lambda value: setter(*value) if type(value) is tuple else setter(value))


def _precision(backend: str, kind: str) -> _Flag:
    both = _flag("fp32_precision_getter", "fp32_precision_setter")
    return _Flag(*(functools.partial(each, backend, kind) for each in both))


def _older_precision(name: str) -> _Flag:
    """It refuses to be read once the newer settings contradict it, and then it has no say."""
    get, setter = _flag(name)

    def read() -> Any:
        try:
            return get()
        except RuntimeError:
            return None

    return _Flag(read, lambda value: value is None or setter(value))


def _determinism() -> _Flag:
    # The public setter would load the compiler, to tell that too.
    is_on, setter = _flag("deterministic_algorithms")
    only_warns = torch.is_deterministic_algorithms_warn_only_enabled
    return _several(
        lambda: (is_on(), only_warns()),
        lambda mode, warns: setter(mode, warn_only=warns),
    )


@functools.cache
def _attention() -> list[_Flag]:
    """Despite their home in torch.backends.cuda, these choose the CPU's kernel too."""
    kernels = ("flash", "mem_efficient", "cudnn", "math")
    return [_flag(f"{each}_sdp_enabled", f"sdp_use_{each}") for each in kernels]


@functools.cache
def _flags() -> dict[str, _Flag]:
    """Setting one may change those after it."""
    return {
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
        "determinism": _determinism(),
        "fast path": _Flag(
            torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled
        ),
        "dtype": _Flag(torch.get_default_dtype, torch.set_default_dtype),
        "backend": _Flag(selection.requested, selection.request),
    }


@functools.cache
def _places() -> dict[str, int]:
    return {name: index for index, name in enumerate(_flags())}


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
            torch_private.optimises_scripts(),
            tuple([each.get() for each in _attention()]),
            [each.get() for each in _flags().values()],
            torch_private.function_modes(),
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
            if (place := _places().get(f"{device.type} {kind}")) is not None:
                dtypes.append(_COMPUTED_IN.get(self.flags[place], torch.float32))
        return max(dtypes, key=rounding_of)

    def _replace_live(self, live: "Settings") -> None:
        torch_private.set_grad_enabled(self.grad_enabled)
        torch.set_autocast_cache_enabled(self.autocast_cache)
        torch_private.optimise_scripts(self.optimises_scripts)
        if self.autocast != live.autocast:
            for kind, (enabled, dtype) in self.autocast.items():
                torch.set_autocast_enabled(kind, enabled)
                torch.set_autocast_dtype(kind, dtype)
        if (self.attention_kernels, self.flags) != (live.attention_kernels, live.flags):
            wanted = (*self.attention_kernels, *self.flags)
            for flag, value in zip((*_attention(), *_flags().values()), wanted, strict=True):
                if flag.get() != value:
                    flag.set(value)
        if self.function_modes != live.function_modes:
            for _ in live.function_modes:
                torch_private.pop_function_mode()
            for mode in self.function_modes:
                torch_private.push_function_mode(mode)


def dispatch_modes() -> set[str]:
    """Their names. A replay does not restore them: most count or log what really runs."""
    count = torch_private.count_dispatch_modes()
    return {type(torch_private.dispatch_mode_at(index)).__name__ for index in range(count)}
