"""Runs pods through the local cluster while agents, operators, kubelets and the API server are killed.

With DRA, nodes are rebooted too. The seed chooses the pods and the faults. Their timing is the machine's.
"""

import argparse
import secrets

from chaos.run import run
from harness.cluster import Namespace, delivery, running_cluster

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--pods", type=int, default=1000)
parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
parser.add_argument("--delivery", choices=["device-plugin", "dra"], default="device-plugin")
options = parser.parse_args()
with running_cluster("simulated"), delivery(Namespace("tranche-system"), options.delivery):
    run(options.pods, options.seed, has_dra=options.delivery == "dra")
