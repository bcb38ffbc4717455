"""Unchanged frameworks on the shared allocator. PYTHON needs Numba and RMM too."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from support import LIBRARIES, TRANCHE


def main():
    sys.path.append(str(LIBRARIES / "python"))
    from . import framework_programs as programs

    def run(case):
        name, allocator, cache = case
        options = ["--memory=8Gi", f"--allocator={allocator}"]
        command = ["timeout", "150", TRANCHE, "run", *options, sys.executable, programs.__file__]
        env = {**os.environ, "TRANCHE_TORCH_CACHE": cache}
        done = subprocess.run(
            [*command, name], env=env, capture_output=True, text=True, check=False
        )
        title = name.replace("_", " ") + (", with PyTorch's cache" if cache == "on" else "")
        print(f"  {title}:", f"FAILED\n{done.stderr[-900:]}" if done.returncode else "yes")
        return not done.returncode

    cases = [(name, "shared", "off") for name in programs.PROGRAMS]
    cases += [(n, "shared", "on") for n in programs.PROGRAMS if "torch" in n or "turns" in n]
    with ThreadPoolExecutor(7) as threads:
        assert all(list(threads.map(run, [*cases, ("install_after_imports", "native", "off")])))
