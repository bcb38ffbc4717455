"""Runs pods through the local cluster while agents, operators, kubelets and the API server are killed.

The seed chooses the pods and the faults. Their timing is the machine's.
"""

import argparse
import secrets

from chaos.run import run
from harness.cluster import running_cluster

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--pods", type=int, default=1000)
parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
options = parser.parse_args()
with running_cluster("simulated"):
    run(options.pods, options.seed)
