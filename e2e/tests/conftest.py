import itertools
import os
import subprocess
import tempfile

import pytest

from harness.cluster import OURS, Namespace, keep_logs
from harness.workstation import Workstation
from support import ROOT, TRANCHE, until


class Machine:
    """This machine with simulated cards, and folders of its own for `tranche run`."""

    def __init__(self, folder, cards, driver):
        os.chmod(folder, 0o755)
        setup = [ROOT / "e2e/simulate-gpus", folder, *cards]
        subprocess.run(setup, check=True, env={**os.environ, "DRIVER_VERSION": driver})
        self.folder, self.tmp = folder, f"{folder}/tmp"
        self.bookings = f"{folder}/bookings"
        for shared in (self.tmp, self.bookings):
            os.mkdir(shared)
            os.chmod(shared, 0o1777)
        self.env = {
            "PATH": os.environ["PATH"],
            "LD_LIBRARY_PATH": f"{folder}/usr/lib/x86_64-linux-gnu",
            "SIMULATED_GPU_DEV": f"{folder}/dev",
            "PYTHONPATH": f"{ROOT}/e2e",
            "PYTHONDONTWRITEBYTECODE": "1",
            "TMPDIR": self.tmp,
            "TRANCHE_BOOKINGS_DIR": self.bookings,
            # So that the programs find the same build.
            **{name: os.environ[name] for name in {"PROFILE", "CARGO_TARGET_DIR"} & {*os.environ}},
        }

    def start(self, *args, env=None, tranche=TRANCHE, **options):
        pipes = {name: subprocess.PIPE for name in ("stdin", "stdout", "stderr")}
        env = {**self.env, **(env or {})}
        return subprocess.Popen([tranche, "run", *args], env=env, text=True, **pipes | options)

    def run(self, *args, **options):
        with self.start(*args, **options) as process:
            out, err = process.communicate(timeout=600)
        return subprocess.CompletedProcess(args, process.returncode, out, err)


@pytest.fixture
def machine_with():
    folders = []

    def make(*cards, driver="580.178.04"):
        # The process that cleans up after `tranche run` may still be at work in it.
        folders.append(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        return Machine(folders[-1].name, cards, driver)

    yield make
    for folder in folders:
        folder.cleanup()


@pytest.fixture
def machine(machine_with):
    """Two cards, each with 24,000 MiB beside the driver's reserve."""
    return machine_with("24576:576", "24576:576")


@pytest.fixture
def workstation(machine):
    """That machine, with several users."""
    with Workstation(machine.folder, machine.env) as shared:
        yield shared


@pytest.fixture(scope="session")
def worker():
    """What sets this worker's cluster apart from those of the others."""
    return os.environ.get("PYTEST_XDIST_WORKER", "")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and "kubernetes" in item.fixturenames and "CLUSTER_DIR" in os.environ:
        keep_logs(os.environ["CLUSTER_DIR"])
    return report


NAMES = (f"team-{os.getpid()}-{number}" for number in itertools.count())


@pytest.fixture
def new_team(kubernetes):
    """Makes new namespaces. Every card is free when a test starts."""
    made = []
    yield lambda: made.append(Namespace(next(NAMES)).create()) or made[-1]
    kubernetes.api.call("DELETE", f"{OURS}/clustergpumemoryquotas")
    for namespace in made:
        namespace.delete()
    until(lambda: not any(namespace.pods() for namespace in made), 120)


@pytest.fixture
def team(new_team):
    return new_team()


@pytest.fixture
def rival(new_team):
    return new_team()
