"""The limit file of the `tranche run` that this process is under."""

import os
import time
from pathlib import Path


def limit_file():
    return Path(os.environ["LD_PRELOAD"].split(":")[0]).with_name("limit")


def replace_limit(change):
    """Rewrites it as the node's agent would, and waits until the guard reads it again."""
    limit = limit_file()
    limit.with_name("new").write_text(change(limit.read_text()))
    limit.with_name("new").rename(limit)
    time.sleep(0.15)


def change_limit(old, new):
    replace_limit(lambda text: text.replace(f" {old}\n", f" {new}\n"))
