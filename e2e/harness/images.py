"""Images with a loader cache that a real ldconfig has written, as nearly all users' images have."""

import json
import os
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
CUDA_IMAGES_PATH = "/usr/local/nvidia/lib:/usr/local/nvidia/lib64"
LINKED = """#include <stdio.h>
int cuInit(unsigned);
int main(int count, char **arguments) {
    printf("cuInit %d", cuInit(0));
    for (int i = 0; i < count; i++) printf(" [%s]", arguments[i]);
    puts("");
}"""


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
        self.path("/etc/ld.so.conf").write_text("include /etc/ld.so.conf.d/*.conf\n")
        self.path("/etc/ld.so.conf.d").mkdir()
        self.path("/etc/ld.so.conf.d/system.conf").write_text("/usr/lib/x86_64-linux-gnu\n")
        self.path("/tmp").mkdir()
        self.path("/tmp").chmod(0o1777)

    def path(self, inside):
        return self.folder / Path(inside).relative_to("/")

    def add(self, file, inside):
        copy = self.path(inside)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.unlink(missing_ok=True)
        shutil.copy(file, copy)

    def add_compat(self, release, works_on=None):
        """A fake of the driver that CUDA's images carry, laid out as they have it.

        `works_on` are the branches of the node's driver that its note lists.
        """
        library = self.path(f"{COMPAT}/libcuda.so.{release}")
        source = f"int cuInit(unsigned flags) {{ return {MISMATCH}; }}"
        if works_on:
            text = json.dumps({"format": 1, "driver": works_on})
            note = [
                '.section .note.cuda.fwd_compatibility,"a",@note',
                f".balign 4; .long 19, {len(text) + 1}, 1",
                f'.asciz "NVIDIA Corporation"; .balign 4; .asciz {json.dumps(text)}; .balign 4',
                ".text",
            ]
            source += f"asm({json.dumps(chr(10).join(note))});"
        compile_c(source, library, "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1")
        library.with_name("libcuda.so.1").symlink_to(library.name)
        library.with_name("libcuda.so").symlink_to("libcuda.so.1")

    def ldconfig(self):
        """As vLLM's image does, it names the compat folder on the command line."""
        compat = [COMPAT] if self.path(COMPAT).exists() else []
        return [LDCONFIG, "-X", "-r", self.folder, *compat]

    def load(self, name, **variables):
        """Puts it on every node, with these variables of its own, and gives its name."""
        if not os.path.lexists(self.path("/etc/ld.so.cache")):
            subprocess.run(self.ldconfig(), check=True)
        variables = {"PATH": "/usr/local/bin:/usr/bin:/bin:/sbin", **variables}
        settings = [f"{key}={value}" for key, value in variables.items()]
        name = f"localhost/{name}:test"
        cluster("image", name, self.folder, f'"Env": {json.dumps(settings)}')
        return name


def image_with_compat(folder, release, works_on=None):
    """Its program `linked` prints what `cuInit` returns, and its own arguments."""
    image = Image(folder)
    image.add_compat(release, works_on)
    compile_c(LINKED, image.path("/usr/bin/linked"), f"-L{image.path(COMPAT)}", "-lcuda")
    return image
