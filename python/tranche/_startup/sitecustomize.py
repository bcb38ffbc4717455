"""Installs the pool in a program that knows nothing of it, then runs that program's own file.

Python imports this as it starts, if its folder comes first in PYTHONPATH. That may be any Python.
"""

import os
import sys


def _install(folder):  # type: (str) -> None
    # A command within one that has the pool inherits PYTHONPATH, and may have chosen otherwise.
    if folder not in os.environ.get("TRANCHE_PYTHONPATH", "").split(os.pathsep):
        return
    try:
        from tranche._install import install_at_startup

        install_at_startup()
    except Exception as error:  # noqa: BLE001
        sys.stderr.write("tranche: the shared allocator is off; it needs Python 3.9 or later: ")
        sys.stderr.write(repr(error) + "\n")


def _run_the_next(folder):  # type: (str) -> None
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


_install(os.path.dirname(__file__))
_run_the_next(os.path.dirname(__file__))
