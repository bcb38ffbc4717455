"""The ways to get `tranche` itself, each tried outside the checkout."""

import os
import subprocess
import sys

import pytest

from support import BUILT, DIST, OLD_GLIBC, ROOT

pytestmark = pytest.mark.slow

USE = "import tranche; b = tranche.empty(1 << 20); print(tranche.stats().devices[0].live, tranche.__file__)"


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def limits(machine, tranche):
    done = machine.run("--memory=1Gi", "--", BUILT / "gpu-hold", "2Gi", tranche=tranche, cwd="/")
    return done.returncode == 3 and "of the 1024 MiB limit" in done.stderr


def pip_install(machine, folder, what, env=None):
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/pip", "install", what, cwd=folder, env=env)
    assert limits(machine, folder / "bin/tranche")
    live, file = run(folder / "bin/python", "-I", "-c", USE, env=machine.env, cwd="/").split()
    assert int(live) == 1 << 20 and file.startswith(str(folder))
    assert run(folder / "bin/kubectl-tranche", "--version").startswith("tranche ")


def test_the_wheel_works_and_loads_on_glibc_2_17(machine, tmp_path):
    (wheel,) = DIST.glob("tranche_gpu-*-py3-none-manylinux_2_17_x86_64.whl")
    pip_install(machine, tmp_path, wheel)
    # This machine's libgcc_s needs its own C library, and conda's does not.
    old = [
        OLD_GLIBC / "lib64/ld-linux-x86-64.so.2",
        "--library-path",
        f"{OLD_GLIBC}/lib64:{ROOT}/.cache/conda/lib",
    ]
    libraries = [*tmp_path.glob("lib/python3.*/site-packages/tranche/*.so")]
    env = {"LD_BIND_NOW": "1", "LD_PRELOAD": ":".join(map(str, libraries))}
    done = subprocess.run(
        [*old, tmp_path / "bin/tranche", "--version"],
        env=env,
        capture_output=True,
        text=True,
        check=True,
    )
    assert len(libraries) >= 2 and done.stdout.startswith("tranche ") and done.stderr == ""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git URL with these files, and an environment in which building them takes least time."""
    folder = tmp_path_factory.mktemp("source")
    run("git", "init", "--bare", folder / "tranche.git")
    git = ["git", f"--git-dir={folder}/tranche.git", f"--work-tree={ROOT}"]
    run(*git, "add", "--all")
    run(*git, "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "All")
    quick = {"CARGO_TARGET_DIR": f"{folder}/target", "CARGO_PROFILE_RELEASE_OPT_LEVEL": "0"}
    yield f"file://{folder}/tranche.git", {**os.environ, **quick}
    run("rm", "-rf", folder)


def test_pip_installs_from_a_git_url(machine, source, tmp_path):
    url, env = source
    pip_install(machine, tmp_path, f"git+{url}", env)


def test_cargo_installs_from_a_git_url(machine, source, tmp_path):
    url, env = source
    run(
        "cargo",
        "install",
        "--locked",
        "--git",
        url,
        "tranche",
        "--root",
        tmp_path,
        cwd=tmp_path,
        env=env,
    )
    assert limits(machine, tmp_path / "bin/tranche")
