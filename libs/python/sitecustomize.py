"""Prepares a program that knows nothing of Tranche, and then runs its own sitecustomize.

Python imports this as it starts, because the guard puts this folder first in PYTHONPATH. That may
be any Python, and every start pays for it, so it imports nothing that Python has not.
"""

import os
import sys

MYPY = False
if MYPY:
    from typing import Any  # noqa: F401

_FOLDER = os.path.dirname(__file__)


class _JaxFraction:
    """Gives JAX our fraction of the share, if the program has chosen none when its backend starts.

    It is among the import system's finders only to see JAX arrive. The environment is left alone:
    JAX runs on the CPU if it finds both of its variables, and children would inherit ours.
    """

    def __init__(self, fraction):  # type: (float) -> None
        self.fraction = fraction
        self.original = None  # type: Any

    def find_spec(self, *_):  # type: (*Any) -> None
        client = sys.modules.get("jaxlib.xla_client")  # type: Any
        if self.original is None and hasattr(client, "generate_pjrt_gpu_plugin_options"):
            self.original = client.generate_pjrt_gpu_plugin_options
            client.generate_pjrt_gpu_plugin_options = self.options

    def options(self, *arguments, **named):  # type: (*Any, **Any) -> Any
        options = self.original(*arguments, **named)
        options.setdefault("memory_fraction", self.fraction)
        return options


def _name_is_taken():  # type: () -> bool
    """Whether the program has another project's `tranche`, as on PyPI, or one of its own."""
    # Python adds the script's folder to the path only later.
    script = os.path.dirname(os.path.join(os.curdir, *getattr(sys, "argv", [])[:1]))
    for finder in sys.meta_path:
        spec = hasattr(finder, "find_spec") and finder.find_spec("tranche", [script] + sys.path)
        # A mere folder of that name has no origin.
        if spec and spec.origin:
            return not os.path.exists(os.path.join(os.path.dirname(spec.origin), "_install.py"))
    return False


def _install_allocator(name):  # type: (str) -> None
    try:
        import importlib.util

        init = os.path.join(_FOLDER, "tranche", "__init__.py")
        spec = importlib.util.spec_from_file_location(name, init)  # type: Any
        package = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(package)
        package._install.install_at_startup()
    except Exception as error:  # noqa: BLE001
        sys.modules.pop(name, None)
        sys.stderr.write("tranche: the shared allocator is off; it needs Python 3.9 or later: ")
        sys.stderr.write(repr(error) + "\n")


def _run_next_sitecustomize():  # type: () -> None
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


def _prepare():  # type: () -> None
    position = sys.path.index(_FOLDER) if _FOLDER in sys.path else 0
    sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
    # A command within another share inherits that one's folder too, and may have chosen otherwise.
    if os.environ.get("TRANCHE_PYTHONPATH", _FOLDER) != _FOLDER:
        return _run_next_sitecustomize()
    name_is_taken = _name_is_taken()
    fraction = os.environ.get("TRANCHE_DEFAULT_XLA_PYTHON_CLIENT_MEM_FRACTION")
    if fraction and sys.version_info >= (3, 9):
        sys.meta_path.insert(0, _JaxFraction(float(fraction)))
    if os.environ.get("TRANCHE_ALLOCATOR") == "shared":
        _install_allocator("_tranche_gpu" if name_is_taken else "tranche")
    try:
        _run_next_sitecustomize()
    finally:
        if not name_is_taken:
            sys.path.insert(position, _FOLDER)


_prepare()
