"""Pods that run this Python and its frameworks on a real card.

Their image has a loader cache, a C compiler and none of the driver's files. What is large comes from
the machine as read-only volumes. The driver comes from Tranche.
"""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections import Counter
from pathlib import Path

from harness.cluster import cluster, container, pod
from harness.images import Image
from support import ROOT, until

PROGRAMS = ROOT / "e2e/gpu"
SYSTEM_LIBRARIES = Path("/usr/lib/x86_64-linux-gnu")
CUDA_LIBRARIES = "/usr/local/cuda/lib64"
# Where the node has the system's libraries less the driver's.
WITHOUT_DRIVER = "/run/without-driver"
DRIVER_FILES = re.compile(
    r"libcuda\.so|libcudadebugger|libnvcuvid|libnvoptix|libnvidia-|lib\w+_nvidia\."
)


def mount_without_driver(scratch, target):
    """A shell script that mounts the system's libraries, with the driver's hidden."""
    names = filter(DRIVER_FILES.match, os.listdir(SYSTEM_LIBRARIES))
    hide = "".join(f"mknod {scratch}/{name} c 0 0; " for name in names)
    overlay = f"mount -t overlay -o lowerdir={scratch}:{SYSTEM_LIBRARIES} none {target}"
    return (
        f"mkdir -p {scratch} {target}; mount -t tmpfs -o mode=755 none {scratch}; {hide}{overlay}"
    )


def python_path():
    folders = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return [str(Path(folder).resolve()) for folder in [ROOT / "e2e", *folders] if folder]


def borrowed():
    """The machine's path for each path in a pod."""
    paths = [sys.prefix, sys.base_prefix, sysconfig.get_path("stdlib"), *python_path()]
    paths += ["/usr/include", "/usr/lib/gcc", "/usr/libexec/gcc", "/usr/local/cuda"]
    found = {Path(path) for path in paths if Path(path).exists()} - {Path("/usr")}
    return {path: path.resolve() for path in sorted(found)} | {SYSTEM_LIBRARIES: WITHOUT_DRIVER}


def load_image(name="frameworks", compat=None):
    """With `compat`, its cache also lists a driver of that release, as that of vLLM's image does."""
    script = mount_without_driver("/run/hidden-driver", WITHOUT_DRIVER)
    cluster("on", "node1", "sh", "-ec", f"if [ ! -e {WITHOUT_DRIVER} ]; then {script}; fi")
    with tempfile.TemporaryDirectory() as folder:
        image = Image(Path(folder, "root"))
        for program in filter(shutil.which, ["cc", "gcc", "g++", "as", "ld"]):
            image.add(shutil.which(program), f"/usr/bin/{program}")
        python = Path(sys.executable)
        while True:
            if not any(python.is_relative_to(path) for path in borrowed()):
                image.add(python, python)
            if not python.is_symlink():
                break
            python = Path(os.path.normpath(python.parent / python.readlink()))
        if compat:
            image.add_compat(compat)
        script = mount_without_driver(f"{folder}/hidden", image.path(SYSTEM_LIBRARIES))
        subprocess.run(
            ["unshare", "--mount", "sh", "-ec", f'{script}; "$@"', "sh", *image.ldconfig()],
            check=True,
        )
        return image.load(name, LD_LIBRARY_PATH=CUDA_LIBRARIES)


def framework_pod(name, share, image, program="workload.py", *arguments, **fields):
    """It runs a program of e2e/gpu. By default, the one argument is the pod's name."""
    paths = dict(enumerate(borrowed().items()))
    variables = {"HOME": "/tmp", "USER": "user", "PYTHONPATH": os.pathsep.join(python_path())}
    app = container(
        image=image,
        command=[sys.executable, "-u", str(PROGRAMS / program), *(arguments or [name])],
        env=[{"name": key, "value": value} for key, value in variables.items()],
        volumeMounts=[
            {"name": f"v{i}", "mountPath": str(inside), "readOnly": True}
            for i, (inside, _) in paths.items()
        ],
    )
    volumes = [{"name": f"v{i}", "hostPath": {"path": str(of)}} for i, (_, of) in paths.items()]
    user = {"runAsUser": 1000, "runAsNonRoot": True}
    options = {"volumes": volumes, "securityContext": user, "restartPolicy": "Never"}
    return pod(name, share, containers=[app], **options, **fields)


def by_pod(card):
    """What NVML says that each pod holds, by UID, and under "card" what the card has lost."""
    held = Counter(card=card.memory().used)
    for pid, size in card.processes().items():
        with contextlib.suppress(OSError):
            if uid := re.search(r"pod([0-9a-f-]{36})", Path(f"/proc/{pid}/cgroup").read_text()):
                held[uid[1]] += size
    return held


def says(team, name, pattern):
    """Each match in the log of a pod, which must not have failed."""
    assert team.phase(name) != "Failed", team.logs(name)[-6000:]
    return re.findall(pattern, team.logs(name), re.MULTILINE)


def report_of(team, name):
    return json.loads(until(lambda: says(team, name, "^report (.*)"), 180)[0])
