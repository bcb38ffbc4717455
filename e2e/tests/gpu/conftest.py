import importlib.util
import os
import shutil

import pytest

from harness.cluster import Namespace, running_cluster
from harness.frameworks import load_image
from support import ROOT
from support.nvml import Card, NoCard


def lacking(what):
    if os.environ.get("GPU") == "real":
        pytest.fail(f"needs {what}", pytrace=False)
    pytest.skip(f"needs {what}; see `make gpu-test`")


@pytest.fixture(scope="package", autouse=True)
def card(worker):
    try:
        found = Card()
    except NoCard as error:
        lacking(f"a real card, and {error}")
    if worker:
        lacking("the card to itself, so it cannot run beside other workers")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT / "e2e"), prepend=os.pathsep)
        yield found


@pytest.fixture(scope="package")
def needs():
    """Takes the Python packages, programs and variables that a test cannot do without."""

    def check(*packages, programs=(), variables=()):
        missing = [name for name in packages if not importlib.util.find_spec(name)]
        missing += [name for name in variables if not os.environ.get(name)]
        if missing := missing + [name for name in programs if not shutil.which(name)]:
            lacking(", ".join(missing))

    return check


@pytest.fixture(scope="package")
def kubernetes(card):
    """One node with the machine's cards, and the chart's default values."""
    with running_cluster("real", "-real"):
        yield Namespace("tranche-system")


@pytest.fixture(scope="package")
def image(kubernetes):
    return load_image()
