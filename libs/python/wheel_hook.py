"""Puts the `tranche` binary and the libraries into the wheel.

It builds them with Cargo, unless TRANCHE_BINARY names a binary that is built already.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

OLDEST_GLIBC = 17


def build(root: str) -> Path:
    if not shutil.which("cargo"):
        raise SystemExit("building Tranche needs Rust; install it, or use a ready-made wheel")
    command = ["cargo", "build", "--locked", "--release", "--package", "tranche"]
    command.append("--message-format=json-render-diagnostics")
    lines = subprocess.check_output(command, cwd=root, text=True).splitlines()
    (binary,) = filter(None, (json.loads(line).get("executable") for line in lines))
    return Path(binary)


def glibc_needed(file: Path) -> int:
    """The newest 2.x among the versions of the symbols that it asks for."""
    found = re.findall(rb"\0GLIBC_2\.(\d+)", file.read_bytes())
    return max([OLDEST_GLIBC, *map(int, found)])


class Hook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        binary = Path(os.environ.get("TRANCHE_BINARY") or build(self.root))
        self.work = tempfile.TemporaryDirectory()
        unpacked = Path(self.work.name, "lib")
        subprocess.run([binary, "unpack", unpacked], check=True)
        names = (
            "libtranche.so",
            "libtranche_guard.so",
            "include/tranche.h",
            "pkgconfig/tranche.pc",
        )
        build_data["force_include"] = {str(unpacked / name): f"tranche/{name}" for name in names}
        plugin = str(Path(self.root, "libs/python/kubectl-tranche"))
        build_data["shared_scripts"] = {str(binary): "tranche", plugin: "kubectl-tranche"}
        build_data["pure_python"] = False
        # The binary carries the libraries, so this covers theirs.
        build_data["tag"] = f"py3-none-manylinux_2_{glibc_needed(binary)}_x86_64"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.work.cleanup()
