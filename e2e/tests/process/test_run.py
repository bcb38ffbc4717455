"""`tranche run` as a command."""

import os
import pty
import re
import select
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness.workstation import watcher_in
from support import BUILT, MIB, OLD_GLIBC_CC, TRANCHE, until

TOTAL = [sys.executable, "-c", "from support.cuda import Cuda; print(Cuda().info()[1])"]
WAIT = ["sh", "-c", "echo $$; exec sleep 60"]


def is_alive(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return stat.read().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize(
    "share, total",
    [("4 gi", 4096 * MIB), ("4GB", 4 * 10**9), ("25 %", 6000 * MIB), ("0.25", 6000 * MIB)],
)
def test_the_command_sees_its_share(machine, share, total):
    done = machine.run("--memory", share, "--", *TOTAL)
    assert (done.stdout, done.stderr) == (f"{total}\n", "")


def test_a_fraction_is_of_the_chosen_card(machine_with):
    done = machine_with("24576", "81920").run("--memory", "10%", "--gpu", "1", "--", *TOTAL)
    assert int(done.stdout) == 8192 * MIB


def test_a_neighbour_changes_nothing_but_draws_a_warning(machine):
    hold = (
        "from workloads.guarded import *; assert Cuda().alloc(20 * GIB); print(flush=True); input()"
    )
    with machine.start("--memory", "90%", "--", sys.executable, "-c", hold) as neighbour:
        neighbour.stdout.readline()
        done = machine.run("--memory", "30%", "--gpu", "0", "--", *TOTAL)
        neighbour.communicate("\n")
    assert int(done.stdout) == 7200 * MIB
    assert "GPU 0 has only 3450Mi free, less than 30%" in done.stderr


def test_a_small_share_draws_a_warning(machine):
    assert "a CUDA context takes" in machine.run("--memory", "600Mi", "true").stderr


@pytest.mark.parametrize(
    "args, status, message",
    [
        (["--memory", "4096", "true"], 2, "write 4096Mi"),
        (["--memory", "-1Gi", "true"], 2, "negative"),
        (["--memory", "1%", "true"], 125, "below the smallest share"),
        (["--memory", "25Gi", "true"], 125, "write 24000Mi or less"),
        (["--memory", "1Gi", "--gpu", "2", "true"], 125, "write one of: 0 (Simulated 24GB), 1"),
        (["--memory", "1Gi", "/dev/null"], 126, "cannot run"),
        (["--memory", "1Gi", "no-such-\x1b[2J"], 127, r'"no-such-\u{1b}[2J"'),
    ],
)
def test_mistakes_are_explained(machine, args, status, message):
    done = machine.run(*args)
    assert done.returncode == status and message in done.stderr
    assert os.listdir(machine.tmp) == []


@pytest.mark.parametrize(
    "card, driver, message",
    [
        ("24576", "525.60.13", "driver 525.60.13 is not one"),
        ("24576", "999.1", "has not passed its self-test: under a limit of 1Gi"),
        ("24576:0:A100 MIG", "580.1", "MIG mode"),
    ],
)
def test_it_refuses_where_the_guard_cannot_work(machine_with, card, driver, message):
    done = machine_with(card, driver=driver).run("--memory", "1Gi", "echo", "ran")
    assert (done.returncode, done.stdout) == (125, "") and message in done.stderr


def test_it_refuses_under_wsl2(machine):
    script = f"{machine.folder}/as-wsl"
    with open(script, "w") as file:
        file.write(f"""#!/usr/bin/env -S unshare -m sh
            echo 6.6.87.2-microsoft-standard-WSL2 >$0.release
            mount --bind $0.release /proc/sys/kernel/osrelease && exec {TRANCHE} "$@"
        """)
    os.chmod(script, 0o755)
    done = machine.run("--memory", "1Gi", "true", tranche=script)
    assert done.returncode == 125 and "WSL2" in done.stderr


def test_it_refuses_with_no_driver(machine):
    done = machine.run("--memory", "1Gi", "true", env={"SIMULATED_GPU_DEV": "/nowhere"})
    assert done.returncode == 125 and "check that nvidia-smi works" in done.stderr


def test_it_needs_no_root_and_leaves_nothing(machine):
    copy = shutil.copy(TRANCHE, machine.folder)
    script = 'cat "${LD_PRELOAD%/*}/limit"; exit 7'
    done = machine.run("--memory", "1Gi", "sh", "-c", script, tranche=copy, user=65534, cwd="/")
    assert done.returncode == 7 and " 1073741824\n" in done.stdout
    until(lambda: os.listdir(machine.tmp) == [], 20)


def test_arguments_and_other_preloads_are_kept(machine):
    awkward = f"{machine.tmp}/a b:$c"
    os.mkdir(awkward)
    command = ["sh", "-c", 'printf "%s|" "${LD_PRELOAD%%:*}" "$@"', "sh", "--gpu", "", "a b", "$x"]
    env = {"LD_PRELOAD": "libm.so.6", "TMPDIR": awkward}
    done = machine.run("--memory", "1Gi", *command, env=env)
    assert (done.stdout, done.stderr) == ("libm.so.6|--gpu||a b|$x|", "")


@pytest.mark.parametrize("name", ["TERM", "INT", "HUP", "USR1", "KILL"])
def test_a_signal_reaches_the_command_and_is_how_it_ends(machine, name):
    number = getattr(signal, f"SIG{name}")
    reset = {"preexec_fn": lambda: [signal.signal(s, signal.SIG_DFL) for s in (1, 2)]}
    with machine.start("--memory", "1Gi", *WAIT, **reset) as process:
        command = int(process.stdout.readline())
        process.send_signal(number)
        assert process.wait(10) == -number
    until(lambda: not is_alive(command) and os.listdir(machine.tmp) == [], 10)


def test_ctrl_c_arrives_once(machine):
    program = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
print("ready", flush=True)
signal.sigwait([signal.SIGINT])
raise SystemExit(9 if signal.sigtimedwait([signal.SIGINT], 1) else 5)
"""
    pid, terminal = pty.fork()
    if pid == 0:
        command = [TRANCHE, "run", "--memory", "1Gi", sys.executable, "-c", program]
        os.execve(TRANCHE, command, machine.env)
    assert b"ready" in os.read(terminal, 100)
    os.write(terminal, b"\x03")
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 5
    os.close(terminal)


def test_the_limit_lasts_as_long_as_what_the_command_left_running(machine):
    later = 'mkfifo "$0"; (cat "$0"; "$@" >"$0.out") >/dev/null 2>&1 & exit 4'
    gate = f"{machine.folder}/gate"
    assert machine.run("--memory", "1Gi", "sh", "-c", later, gate, *TOTAL).returncode == 4
    open(gate, "w").close()
    until(lambda: os.listdir(machine.tmp) == [], 20)
    with open(f"{gate}.out") as out:
        assert int(out.read()) == 1024 * MIB


def test_a_killed_group_leaves_nothing(machine):
    with machine.start("--memory", "1Gi", *WAIT, start_new_session=True) as process:
        process.stdout.readline()
        os.killpg(process.pid, signal.SIGKILL)
    until(lambda: os.listdir(machine.tmp) == [], 20)


def test_what_a_killed_watcher_left_goes_with_the_next_run(machine):
    with machine.start("--memory", "1Gi", *WAIT) as process:
        process.stdout.readline()
        os.kill(watcher_in(machine.tmp), signal.SIGKILL)
        (left,) = Path(machine.tmp).iterdir()
        machine.run("--memory", "1Gi", "true")
        assert left.exists()
        process.kill()
    machine.run("--memory", "1Gi", "true")
    until(lambda: os.listdir(machine.tmp) == [], 20)


def test_the_command_is_the_process_that_was_started_and_has_no_child(machine):
    """So SIGSTOP, and a signal to its group, are the same as without a limit."""
    with machine.start("--memory", "1Gi", *WAIT, start_new_session=True) as process:
        assert int(process.stdout.readline()) == process.pid
        assert Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text() == ""
        assert os.getsid(watcher_in(machine.tmp)) != process.pid
        process.kill()


@pytest.mark.parametrize("setup", ["true", "trap '' PIPE HUP CHLD", "exec <&- 2>&- 7</dev/null"])
def test_the_command_inherits_what_it_would_without_a_limit(machine, setup):
    show = "ls -l /proc/self/fd/ | grep -o '[0-9]* -> ....'"
    signals = "grep -E '^Sig(Ign|Blk)' /proc/self/status"
    for command in (show, signals):
        bare, limited = (
            subprocess.check_output(["bash", "-c", f"{setup}; {run} {command}"], env=machine.env)
            for run in ("", f"{TRANCHE} run -m 1Gi")
        )
        assert limited == bare != b""


def test_a_stream_that_the_command_closes_ends_for_its_reader(machine):
    reader, writer = os.pipe()
    script = f"exec >&- {writer}>&-; read line"
    with machine.start("-m", "1Gi", "bash", "-c", script, pass_fds=[writer]) as process:
        os.close(writer)
        for stream in (process.stdout.fileno(), reader):
            assert select.select([stream], [], [], 20)[0] and os.read(stream, 1) == b""
        assert process.poll() is None
    os.close(reader)


def test_no_other_user_can_open_the_ledger(machine):
    with machine.start("--memory", "1Gi", *WAIT) as process:
        process.stdout.readline()
        (ledger,) = Path(machine.tmp).glob("*/ledger")
        cut = subprocess.run(
            ["truncate", "-s0", ledger], user=65534, capture_output=True, check=False
        )
        process.kill()
    assert b"Permission denied" in cut.stderr


def test_a_child_that_becomes_another_user_gets_no_memory(machine):
    hold = shutil.copy(BUILT / "gpu-hold", machine.folder)
    done = machine.run("-m", "1Gi", "setpriv", "--reuid=65534", hold, "2Gi")
    assert done.returncode != 0 and "ledger" in done.stderr


AFTER_A_CLEANER = """
import shutil, subprocess, sys
from workloads.guarded import *
cuda = Cuda()
assert cuda.alloc(512 * MIB)
free = free_now()
for _ in range(2):
    shutil.rmtree(os.path.dirname(os.environ["LD_PRELOAD"]), ignore_errors=True)
    child = "import tranche; from workloads.guarded import *; print(free_now())"
    assert int(subprocess.check_output([sys.executable, "-c", child])) <= free < 512 * MIB
    assert cuda.alloc(64 * MIB) and not cuda.alloc(512 * MIB)
"""


def test_children_share_the_limit_after_the_folder_is_deleted(machine):
    done = machine.run("--memory", "1Gi", sys.executable, "-c", AFTER_A_CLEANER)
    assert done.returncode == 0, done.stderr
    until(lambda: os.listdir(machine.tmp) == [], 20)


def test_no_program_starts_with_a_guard_that_another_user_has_put_there(machine):
    script = 'echo "$LD_PRELOAD"; read line; /bin/echo started'
    with machine.start("--memory", "1Gi", "sh", "-c", script) as process:
        os.chown(process.stdout.readline().strip(), 65534, 65534)
        out, err = process.communicate("\n")
    assert out == "" and "another user has replaced the guard" in err


START = r"""
#define _GNU_SOURCE
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>
#define SHOW "echo $LD_PRELOAD $A $*"
#define ARGUMENTS "sh", "-c", SHOW, "sh", "1", "2", "3", "4", NULL
int main(void) {
    char *arguments[] = {ARGUMENTS}, *given[] = {"LD_PRELOAD=libm.so.6", "A=a", NULL};
    pid_t child;
    if (execl("/nowhere", ARGUMENTS) != -1) return 1;
    #define WAY(start) if (!fork()) { start; wait(NULL); _exit(0); } wait(NULL);
    WAY(execve("/bin/sh", arguments, given))
    WAY(execvpe("sh", arguments, given))
    WAY(execle("/bin/sh", ARGUMENTS, given))
    WAY(fexecve(open("/bin/sh", O_RDONLY), arguments, given))
    WAY(posix_spawn(&child, "/bin/sh", NULL, NULL, arguments, given))
    WAY(posix_spawnp(&child, "sh", NULL, NULL, arguments, given))
    clearenv(), putenv(given[0]), putenv(given[1]);
    WAY(execv("/bin/sh", arguments))
    WAY(execvp("sh", arguments))
    WAY(execl("/bin/sh", ARGUMENTS))
    WAY(execlp("sh", ARGUMENTS))
    WAY(system("set 1 2 3 4;" SHOW))
    WAY(pclose(popen("set 1 2 3 4;" SHOW, "w")))
}
"""


@pytest.mark.parametrize(
    "compiler", [["cc"], ["musl-gcc"], OLD_GLIBC_CC], ids=["new", "musl", "old"]
)
def test_every_way_to_start_a_program_keeps_the_guard(machine, compiler):
    program = f"{machine.folder}/start"
    subprocess.run([*compiler, "-xc", "-", "-o", program], input=START, text=True, check=True)
    done = machine.run("--memory", "1Gi", program)
    line = rf"libm\.so\.6:{machine.tmp}/[\w-]+/libtranche_guard\.so a 1 2 3 4\n"
    assert re.fullmatch(f"({line}){{12}}", done.stdout), done


def test_its_guard_needs_no_library_and_cannot_panic(machine):
    script = 'readelf --dynamic "$LD_PRELOAD"; grep -c "the guard panicked" "$LD_PRELOAD"'
    said = machine.run("--memory", "1Gi", "sh", "-c", script).stdout
    assert "INIT_ARRAY" in said and said.endswith("\n0\n")
    assert not re.search("NEEDED|VERNEED|TEXTREL", said)


@pytest.mark.parametrize(
    "launch",
    [
        'LD_PRELOAD=libm.so.6 exec "$@"',
        'unset LD_PRELOAD; "$@"',
        'env -i $(env | grep -E "^(LD_LIB|SIMUL|PYTHONP)") $(seq -f V%g=1 3000) "$@"',
        f'{TRANCHE} run -m 1Gi env -u LD_PRELOAD "$@"',
    ],
    ids=["set", "unset", "fresh", "nested"],
)
def test_a_launch_script_with_its_own_environment_stays_limited(machine, launch):
    done = machine.run("--memory", "1Gi", "bash", "-c", launch, "bash", *TOTAL)
    assert done.stdout == f"{1024 * MIB}\n", done.stderr


@pytest.mark.parametrize(
    "driver, verdict", [("615.1", "was stopped at"), ("999.1", "a process took")]
)
def test_the_self_test_tells_whether_a_newer_driver_is_held(machine_with, driver, verdict):
    machine = machine_with("24576", driver=driver)
    done = subprocess.run(
        [TRANCHE, "self-test"], env=machine.env, capture_output=True, text=True, check=False
    )
    assert verdict in done.stdout + done.stderr and done.returncode == (driver == "999.1")
    assert os.listdir(machine.tmp) == []


def test_a_newer_driver_is_tested_once_and_then_limits_a_command(machine_with, tmp_path):
    machine = machine_with("24576", driver="615.1")
    home = {"HOME": str(tmp_path)}
    assert machine.run("--memory", "1Gi", *TOTAL, env=home).stdout == f"{1024 * MIB}\n"
    # The test needs 2 GiB, so it could not pass again on this card.
    small = machine_with("1536", driver="615.1")
    assert small.run("--memory", "1Gi", *TOTAL, env=home).stdout == f"{1024 * MIB}\n"
    assert "needs 2Gi free" in small.run("--memory", "1Gi", *TOTAL).stderr
