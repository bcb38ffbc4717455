"""Images with a loader cache that a real ldconfig has written, as nearly all users' images have."""

import json
import shutil
import subprocess
from pathlib import Path

from harness.cluster import cluster
from support import BUILT, ROOT

# On Ubuntu the plain name is a script.
LDCONFIG = next(filter(Path.exists, map(Path, ["/sbin/ldconfig.real", "/sbin/ldconfig"])))
COMPAT = "/usr/local/cuda-12.9/compat"
# CUDA_ERROR_SYSTEM_DRIVER_MISMATCH, which NVIDIA's own answers on a driver that is newer than it.
MISMATCH = 803


def compile_c(source, output, *flags):
    output.parent.mkdir(parents=True, exist_ok=True)
    command = ["cc", "-xc", "-", "-xnone", "-o", output, *flags]
    subprocess.run(command, input=source, text=True, check=True)


class Image:
    """It starts with glibc, ldconfig, busybox and gpu-hold, and no file of the node's driver."""

    def __init__(self, folder):
        self.folder = folder
        script = '. "$0"; add_runtime "$1" "$tools/busybox" "$2"; cd "$1/usr/bin"'
        script += (
            '; for name in $(busybox --list); do [ -e "$name" ] || ln -s busybox "$name"; done'
        )
        arguments = [ROOT / "scripts/common.sh", folder, BUILT / "gpu-hold"]
        subprocess.run(["bash", "-ec", script, *arguments], check=True)
        self.add(LDCONFIG, "/sbin/ldconfig")
        self.path("/etc/ld.so.conf").write_text("/usr/lib/x86_64-linux-gnu\n")
        self.path("/tmp").mkdir()
        self.path("/tmp").chmod(0o1777)

    def path(self, inside):
        return self.folder / Path(inside).relative_to("/")

    def add(self, file, inside):
        copy = self.path(inside)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.unlink(missing_ok=True)
        shutil.copy(file, copy)

    def add_compat(self, release):
        """A fake of the driver that CUDA's images carry, laid out as they have it."""
        library = self.path(f"{COMPAT}/libcuda.so.{release}")
        source = f"int cuInit(unsigned flags) {{ return {MISMATCH}; }}"
        compile_c(source, library, "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1")
        library.with_name("libcuda.so.1").symlink_to(library.name)
        library.with_name("libcuda.so").symlink_to("libcuda.so.1")

    def ldconfig(self):
        """As vLLM's image does, it names the compat folder on the command line."""
        compat = [COMPAT] if self.path(COMPAT).exists() else []
        return [LDCONFIG, "-X", "-r", self.folder, *compat]

    def load(self, name, **variables):
        """Puts it on every node, with these variables of its own, and gives its name."""
        if not self.path("/etc/ld.so.cache").exists():
            subprocess.run(self.ldconfig(), check=True)
        variables = {"PATH": "/usr/local/bin:/usr/bin:/bin:/sbin", **variables}
        settings = [f"{key}={value}" for key, value in variables.items()]
        name = f"localhost/{name}:test"
        cluster("image", name, self.folder, f'"Env": {json.dumps(settings)}')
        return name
