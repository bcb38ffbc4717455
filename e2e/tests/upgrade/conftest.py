import subprocess

import pytest

from support import ROOT


@pytest.fixture(scope="package")
def first_release():
    """Its files, with what it shipped in dist/."""
    subprocess.run([ROOT / "scripts/first-release"], check=True)
    return ROOT / ".cache/first-release"
