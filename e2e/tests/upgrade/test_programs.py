"""Programs that were written for the first release, on today's libraries."""

import os
import shutil
import subprocess
import sys

import pytest

from support import BUILT, DIST, LIBRARIES, ROOT

pytestmark = pytest.mark.slow

PROGRAM = r"""
#include <stdio.h>
#include <tranche.h>
int main(void) {
    void *block, *more;
    if (tranche_alloc(&block, 1500 << 20, 0, NULL)) return 1;
    int refusal = tranche_alloc(&more, 1500 << 20, 0, NULL);
    printf("%d %.13s", refusal == TRANCHE_OUT_OF_MEMORY, tranche_last_error());
    return tranche_free(block, NULL);
}
"""


def test_a_c_program_that_was_linked_against_it_runs(first_release, machine, tmp_path):
    old, program = first_release / "dist/lib", tmp_path / "program"
    command = ["cc", f"-I{old}/include", "-xc", "-", f"-L{old}", "-ltranche", "-o", program]
    subprocess.run(command, input=PROGRAM, text=True, check=True)
    path = {"LD_LIBRARY_PATH": f"{LIBRARIES}:{machine.env['LD_LIBRARY_PATH']}"}
    done = machine.run("--memory=2Gi", program, env=path)
    assert (done.returncode, done.stdout) == (0, "1 out of memory")


def test_every_function_of_its_header_is_still_exported(first_release):
    def exports(folder):
        command = ["nm", "-D", "--defined-only", "--format=just-symbols", folder / "libtranche.so"]
        return set(subprocess.check_output(command, text=True).split())

    header = (first_release / "dist/lib/include/tranche.h").read_text()
    declared = {name for name in exports(first_release / "dist/lib") if f"{name}(" in header}
    assert len(declared) > 10 and declared <= exports(LIBRARIES)


def test_its_own_tests_of_the_python_package_pass(first_release, tmp_path):
    for folder in ("e2e", "scripts"):
        shutil.copytree(first_release / folder, tmp_path / folder)
    for file in ("pyproject.toml", "Cargo.toml"):
        shutil.copy(first_release / file, tmp_path)
    (tmp_path / "target").mkdir()
    for link, target in {"dist": DIST, "target/release": BUILT, ".cache": ROOT / ".cache"}.items():
        (tmp_path / link).symlink_to(target)
    os.chmod(tmp_path, 0o755)
    env = {name: os.environ[name] for name in ("PATH", "HOME")}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "e2e/tests/test_python.py"]
    subprocess.run(command, cwd=tmp_path, env=env, check=True)
