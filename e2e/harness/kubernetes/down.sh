#!/bin/bash
# Stop a cluster started by up.sh and delete its state. Usage: down.sh STATE_DIR
set -euo pipefail
state=${1:?usage: $0 STATE_DIR}
[ -e "$state" ] || exit 0
[ -f "$state/cgroups" ] || { echo "$state was not made by up.sh" >&2; exit 1; }

# Every process of the cluster is in its cgroups. Its links and mounts go with the last one.
mapfile -t cgroups <"$state/cgroups"
for cg in "${cgroups[@]}"; do
  for _ in {1..100}; do
    [ -d "$cg" ] || continue 2
    mapfile -t pids < <(find "$cg" -name cgroup.procs -exec cat {} + 2>/dev/null)
    kill -KILL "${pids[@]}" 2>/dev/null || true
    find "$cg" -depth -type d -exec rmdir {} + 2>/dev/null || sleep 0.1
  done
  echo "could not empty $cg" >&2
  exit 1
done
rm -rf --one-file-system "$state"
