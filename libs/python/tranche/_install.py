"""Putting frameworks on the pool, and telling which are on it."""

from __future__ import annotations

import functools
import importlib
import sys
import warnings
from typing import NamedTuple, Protocol, cast

from . import _native
from ._controls import DeviceStats, device_stats
from ._errors import TooLateError
from ._imports import after_import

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
        """Whether the framework has memory that it could never trade with the pool."""

    def attach(self) -> None:
        """Puts the framework on the pool."""

    def departure(self) -> str | None:
        """Why the framework is not on the pool after all."""


class Stats(NamedTuple):
    """The pool of each device, and the frameworks that have been imported."""

    devices: tuple[DeviceStats, ...]
    on_pool: tuple[str, ...]
    off_pool: dict[str, str]
    """Why each of the others is not on it."""


_attached: set[str] = set()
_failures: dict[str, str] = {}
keep_torch_cache: bool | None = None


def install(*frameworks: str, torch_cache: bool | None = None) -> None:
    """Puts these frameworks, or else all, on the pool: now, or whenever they are imported.

    With `torch_cache`, PyTorch keeps its own cache, and fills that from the pool. Raises
    `TooLateError`, and changes nothing, if one of them has already used a GPU.
    """
    global keep_torch_cache
    names = [_canonical(name) for name in frameworks] or list(FRAMEWORKS)
    _native.library().tranche_python_check()
    new = [name for name in dict.fromkeys(names) if name not in _attached]
    present = [name for name in new if _is_imported(name)]
    if late := [name for name in present if _adapter(name).has_started()]:
        raise TooLateError(
            f"{' and '.join(late)} used the GPU before tranche.install(). Call that first, at the "
            "top of the program; or start it with `tranche run --allocator shared`, or in a pod "
            "with the annotation `tranche.dev/allocator: shared`"
        )
    if torch_cache is not None:
        keep_torch_cache = torch_cache
        if "torch" in _attached:
            _native.library().tranche_torch_direct(not torch_cache)
    for name in new:
        _attach_when_imported(name)


def install_at_startup() -> None:
    """As `install`, but it loads nothing into a program that imports no framework."""
    for name in FRAMEWORKS:
        _attach_when_imported(name)


def stats() -> Stats:
    """What the pool holds, and who is using it. It starts CUDA, though no context."""
    reasons = {name: _reason(name) for name in FRAMEWORKS if _is_imported(name)}
    return Stats(
        devices=tuple(map(device_stats, _native.devices())),
        on_pool=tuple(name for name, reason in reasons.items() if reason is None),
        off_pool={name: reason for name, reason in reasons.items() if reason is not None},
    )


def _canonical(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"name each framework in a string of its own, not as {name!r}")
    word = name.strip().lower()
    if (word := _ALIASES.get(word, word)) not in _MODULES:
        raise ValueError(f"the framework {name!r} is not one of {', '.join(FRAMEWORKS)}")
    return word


def _is_imported(name: str) -> bool:
    return sys.modules.get(_MODULES[name]) is not None


def _adapter(name: str) -> _Adapter:
    return cast(_Adapter, importlib.import_module(f"._adapters.{name}", __package__))


def _attach_when_imported(name: str) -> None:
    if _is_imported(name):
        _attach(name)
    else:
        after_import(_MODULES[name], functools.partial(_attach, name))


def _attach(name: str) -> None:
    """A framework that cannot be put on the pool still works, so its import must not fail."""
    try:
        _native.library().tranche_python_check()
        _adapter(name).attach()
    except Exception as error:  # noqa: BLE001
        _failures[name] = str(error) or repr(error)
        message = f"tranche: {name} keeps its own allocator: {_failures[name]}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    else:
        _attached.add(name)


def _reason(name: str) -> str | None:
    if name in _attached:
        return _adapter(name).departure()
    return _failures.get(name, "tranche.install() has not put it there")
