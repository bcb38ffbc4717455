"""`tranche completions`."""

import subprocess

from support import TRANCHE
from support.alone import alone


def test_completions():
    def offered(*words):
        script = f"""source <({TRANCHE} completions bash); COMP_WORDS=(tranche "$@"); COMP_CWORD=$#
            _tranche tranche "${{@: -1}}" "${{COMP_WORDS[-2]}}"; echo "${{COMPREPLY[@]}}" """
        return subprocess.check_output(["bash", "-c", script, "-", *words], text=True).split()

    assert offered("d") == ["doctor"] and offered("top", "--wa") == ["--watch"]
    assert offered("fi") == []
    assert all("doctor" in alone({}, "completions", shell).stdout for shell in ("zsh", "fish"))
