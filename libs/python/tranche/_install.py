"""Switching frameworks to the shared allocator, and telling which of them use it."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import NamedTuple, Protocol, cast

from . import _native, _options, _versions
from ._controls import DeviceStats, device_stats
from ._errors import Error, TooLateError
from ._imports import after_import
from ._notices import notify

# Each framework's name, and the module whose import means that it is in use.
_MODULES = {
    "cupy": "cupy",
    "jax": "jax",
    "numba": "numba.cuda",
    "rmm": "rmm",
    "tensorflow": "tensorflow",
    "tensorrt": "tensorrt",
    "torch": "torch",
}
_ALIASES = {"cudf": "rmm", "numba.cuda": "numba", "pytorch": "torch", "tf": "tensorflow"}

FRAMEWORKS = tuple(_MODULES)
"""The names that `install` takes."""


class _Adapter(Protocol):
    """A module of `_adapters`. It is imported only once its framework has been."""

    def has_started(self) -> bool:
        """Whether the framework has memory that it could never give to the shared allocator."""

    def attach(self) -> None:
        """Switches the framework to the shared allocator."""

    def off_pool_reason(self) -> str | None:
        """Why the framework does not use the shared allocator after all."""


class Stats(NamedTuple):
    """The figures of each device, and the frameworks that have been imported."""

    devices: tuple[DeviceStats, ...]
    on_pool: tuple[str, ...]
    """The frameworks that use the shared allocator."""
    off_pool: dict[str, str]
    """Why each of the others does not."""

    def __str__(self) -> str:
        lines = [f"GPU {number}: {device}" for number, device in enumerate(self.devices)]
        lines.append(f"On the shared allocator: {', '.join(self.on_pool) or 'no framework'}")
        lines += (f"{name} is not: {reason}" for name, reason in self.off_pool.items())
        return "\n".join(lines)


_attached: set[str] = set()
_failures: dict[str, str] = {}


def install(*frameworks: str, torch_cache: bool | None = None) -> None:
    """Switches these frameworks, or else all, to the shared allocator: now, or when imported.

    With `torch_cache`, PyTorch keeps its own cache, and fills that from the shared allocator.
    Raises `TooLateError`, and changes nothing, if one of them has already used a GPU.
    """
    names = [_canonical_name(name) for name in frameworks] or list(FRAMEWORKS)
    _native.library().tranche_python_check()
    new = [name for name in dict.fromkeys(names) if name not in _attached]
    present = [name for name in new if _is_imported(name)]
    if late := [name for name in present if _has_started(name)]:
        raise TooLateError(
            f"{' and '.join(late)} used the GPU before tranche.install(). Call that first, at the "
            "top of the program; or start it with `tranche run --allocator shared`, or in a pod "
            "with the annotation `tranche.dev/allocator: shared`"
        )
    if torch_cache is not None:
        _options.torch_cache = torch_cache
        if "torch" in _attached:
            _native.library().tranche_torch_direct(not torch_cache)
    for name in new:
        _attach_when_imported(name)


def install_at_startup() -> None:
    """As `install`, but it loads nothing into a program that imports no framework."""
    for name in FRAMEWORKS:
        _attach_when_imported(name)


def stats() -> Stats:
    """What the allocator holds, and who is using it. It starts CUDA, though no context."""
    reasons = {name: _off_pool_reason(name) for name in FRAMEWORKS if _is_imported(name)}
    return Stats(
        devices=tuple(map(device_stats, _native.devices())),
        on_pool=tuple(name for name, reason in reasons.items() if reason is None),
        off_pool={name: reason for name, reason in reasons.items() if reason is not None},
    )


def _canonical_name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"{name!r} is not a framework's name; write install('torch', 'cupy')")
    word = name.strip().lower()
    word = _ALIASES.get(word, word)
    if word not in _MODULES:
        raise ValueError(f"the framework {name!r} is not one of {', '.join(FRAMEWORKS)}")
    return word


def _is_imported(name: str) -> bool:
    return sys.modules.get(_MODULES[name]) is not None


def _adapter(name: str) -> _Adapter:
    return cast(_Adapter, importlib.import_module(f"._adapters.{name}", __package__))


def _has_started(name: str) -> bool:
    """A framework that cannot be switched at all is not late, and `_attach` will say so."""
    try:
        return not _versions.why_unsupported(name) and _adapter(name).has_started()
    except Exception:  # noqa: BLE001
        return False


def _attach_when_imported(name: str) -> None:
    if _is_imported(name):
        _attach(name)
    else:
        after_import(_MODULES[name], functools.partial(_attach, name))


def _attach(name: str) -> None:
    """A framework that cannot be switched still works, so its import must not fail."""
    try:
        if reason := _versions.why_unsupported(name):
            raise Error(reason)
        _native.library().tranche_python_check()
        _native.library().tranche_python_check_addresses()
        _adapter(name).attach()
    except Exception as error:  # noqa: BLE001
        _failures[name] = str(error) or repr(error)
        notify(f"{name} keeps its own allocator: {_failures[name]}")
    else:
        _attached.add(name)


def _allocates_from_rmm(name: str) -> bool:
    """As cuDF has CuPy and Numba do."""
    of_rmm = sys.modules.get(f"rmm.allocators.{name}")
    if name == "cupy" and of_rmm:
        return sys.modules["cupy"].cuda.get_allocator() is of_rmm.rmm_cupy_allocator
    if name == "numba" and of_rmm:
        return sys.modules["numba.cuda.cudadrv.driver"]._memory_manager is of_rmm.RMMNumbaManager
    return False


def _off_pool_reason(name: str) -> str | None:
    if _allocates_from_rmm(name):
        reason = _off_pool_reason("rmm")
        return reason and f"it allocates from RMM, and {reason}"
    if name in _attached:
        return _adapter(name).off_pool_reason()
    return _failures.get(name, "tranche.install() has not put it there")
