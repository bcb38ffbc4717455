#!/bin/bash
# Starts etcd, the control plane and some nodes, each host in its own network, mount and cgroup
# namespaces. Nodes have their own /run, /var/lib and /var/log. It needs root, and no network.
# Usage: [IP_FAMILY=ipv6] up.sh STATE_DIR BIN_DIR [NODES]
set -euo pipefail
[ $# -ge 2 ] || { echo "usage: $0 STATE_DIR BIN_DIR [NODES]" >&2; exit 2; }
[ ! -e "$1" ] || { echo "$1 exists: run down.sh on it first" >&2; exit 1; }
state=$(realpath -m "$1") bin=$(realpath "$2") nodes=${3:-1}
# In these patterns, N stands for a node's number.
api=10.200.0.1 api_service=10.96.0.1 services=10.96.0.0/16 pods=10.244.0.0/16 anywhere=0.0.0.0
gateway_of=10.200.N.1 address_of=10.200.N.2 prefix=24 pods_of=10.244.N.0/24 api_host=$api
if [ "${IP_FAMILY:-ipv4}" = ipv6 ]; then
  api=fd00:200::1 api_service=fd00:96::1 services=fd00:96::/112 pods=fd00:244::/32 anywhere=::
  gateway_of=fd00:200:N::1 address_of=fd00:200:N::2 prefix=64 pods_of=fd00:244:N::/64 api_host=[$api]
fi
export PATH=$bin:$PATH
mkdir -p "$state" && chmod 700 "$state" && cd "$state"
trap 'echo "failed: logs are in $state/*/" >&2' ERR

retry() { # up to TIMEOUT seconds
  local end=$((SECONDS + ${TIMEOUT:-120}))
  until "$@" &>/dev/null; do
    ((SECONDS < end)) || { echo "timed out: $*" >&2; return 1; }
    sleep 0.3
  done
}

# Cgroups: one subtree per hierarchy, listed in ./cgroups. down.sh stops whatever is in them.
tag=cluster-$(sha256sum <<<"$state" | cut -c1-8)
if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
  v1=
  echo "${CGROUP_PARENT:-/sys/fs/cgroup}/$tag" >cgroups
else
  v1=$(awk -F: '$2 != "" {print $2}' /proc/self/cgroup)
  awk -F: -v tag="$tag" '$2 != "" {sub("name=", "", $2); print "/sys/fs/cgroup/" $2 $3 "/" tag}' \
    /proc/self/cgroup >cgroups
fi
make_cgroup() {
  local parent=${1%/*} c
  mkdir "$1"
  if [ -z "$v1" ]; then
    for c in cpu cpuset memory pids io hugetlb; do
      if grep -qw $c "$parent/cgroup.controllers" && ! grep -qw $c "$1/cgroup.controllers"; then
        echo +$c >"$parent/cgroup.subtree_control"
      fi
    done
  elif [ -e "$1/cpuset.cpus" ]; then
    for c in cpus mems; do cat "$parent/cpuset.$c" >"$1/cpuset.$c"; done
  fi
}
mapfile -t cgroups <cgroups
for cg in "${cgroups[@]}"; do make_cgroup "$cg"; done

# This process keeps a way back to the machine's own namespaces, so ./on also works from a host.
for cg in "${cgroups[@]}"; do make_cgroup "$cg/outside"; done
setsid sleep infinity </dev/null &>/dev/null &
outside=$!
for cg in "${cgroups[@]}"; do echo $outside >"$cg/outside/cgroup.procs"; done

# ./on HOST COMMAND... runs a command on "control" or "nodeN", with kubectl and helm set up.
cat >on <<END
#!/bin/bash
export PATH="$bin:\$PATH" KUBECONFIG="$state/admin.conf" KUBECACHEDIR="$state/cache"
unset http_proxy https_proxy HTTP_PROXY HTTPS_PROXY
[ /proc/self/ns/mnt -ef /proc/$outside/ns/mnt ] ||
  exec nsenter -t $outside -m -C env -C "\$PWD" "$state/on" "\$@"
for cg in \$(<"$state/cgroups"); do echo \$\$ >"\$cg/\$1/system/cgroup.procs" || exit; done
exec nsenter -t "\$(<"$state/\$1/pid")" -n -m -u -C env -C "\$PWD" "\${@:2}"
END
chmod +x on

inside_host() { # first process of a host, in its new namespaces
  set -e
  local c
  echo "$1" >/proc/sys/kernel/hostname
  ip link set lo up
  echo 1 >/proc/sys/net/ipv4/ip_forward
  if [ -e /proc/sys/net/ipv6 ]; then
    echo 1 >/proc/sys/net/ipv6/conf/all/forwarding
    echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad
  fi
  umount -l /sys/fs/cgroup
  if [ -z "$2" ]; then mount -t cgroup2 none /sys/fs/cgroup; else mount -t tmpfs none /sys/fs/cgroup; fi
  for c in $2; do
    mkdir "/sys/fs/cgroup/${c#name=}"
    mount -t cgroup -o "${c/#name=/none,name=}" none "/sys/fs/cgroup/${c#name=}"
  done
  mount -t tmpfs none /run
  mount --bind "$1/lib" /var/lib
  mount --bind "$1/log" /var/log
  # The kubelet writes these machine-wide settings; give it plain files instead.
  for c in vm/{overcommit_memory,panic_on_oom} kernel/{panic,panic_on_oops,keys/root_max{keys,bytes}}; do
    [ -e "/proc/sys/$c" ] || continue
    cat "/proc/sys/$c" >"/run/${c##*/}" && mount --bind "/run/${c##*/}" "/proc/sys/$c"
  done
  # A pod in a user namespace may mount /proc only if the node has one with nothing mounted in it.
  mkdir /run/proc && mount -t proc none /run/proc
  mount --make-rshared /
  echo $$ >"$1/pid"
  exec sleep infinity
}
make_host() {
  mkdir -p "$1"/{lib,log}
  for cg in "${cgroups[@]}"; do make_cgroup "$cg/$1"; done
  (
    for cg in "${cgroups[@]}"; do echo $BASHPID >"$cg/$1/cgroup.procs"; done
    exec setsid unshare -n -m -u -C bash -c "$(declare -f inside_host); inside_host $1 '$v1'"
  ) </dev/null &>"$1/host.log" &
  retry test -s "$1/pid"
  for cg in "${cgroups[@]}"; do # cgroup v2 keeps processes in leaves only
    mkdir "$cg/$1/system"
    [ ! -e "$cg/cpuset.cpus" ] || [ -z "$v1" ] ||
      for c in cpus mems; do cat "$cg/cpuset.$c" >"$cg/$1/system/cpuset.$c"; done
    cat "$1/pid" >"$cg/$1/system/cgroup.procs"
    [ -n "$v1" ] || sed -E 's/\w+/+&/g' "$cg/$1/cgroup.controllers" >"$cg/$1/cgroup.subtree_control"
  done
}
start() { # HOST PROGRAM ARGS...: leaves HOST/PROGRAM.{sh,pid,log}; run the .sh to start it again
  cat >"$1/$2.sh" <<END
cd "$state"
setsid ./on $(printf '%q ' "$@") </dev/null >>$1/$2.log 2>&1 &
echo \$! >$1/$2.pid
END
  bash "$1/$2.sh"
}

# One certificate is both the API server's identity and its client for the kubelets.
certify() { openssl req -x509 -newkey rsa:2048 -nodes -days 30 -config /dev/null -keyout "$1.key" -out "$1.crt" "${@:2}" 2>/dev/null; }
certify ca -subj /CN=ca -addext basicConstraints=critical,CA:TRUE
certify tls -subj /O=system:masters/CN=cluster -CA ca.crt -CAkey ca.key \
  -addext "subjectAltName=IP:10.200.0.1,IP:$api,IP:$api_service,DNS:kubernetes.default.svc"
account() { # FILE USER GROUP
  local token
  token=$(openssl rand -hex 16)
  echo "$token,$2,$2,$3" >>tokens.csv
  cat >"$1.conf" <<END
{"apiVersion": "v1", "kind": "Config", "current-context": "c",
 "clusters": [{"name": "c", "cluster": {"server": "https://$api_host", "certificate-authority": "$state/ca.crt"}}],
 "users": [{"name": "c", "user": {"token": "$token"}}],
 "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}]}
END
  chmod 600 "$1.conf"
}
account admin admin system:masters
for n in $(seq "$nodes"); do account "node$n" "system:node:node$n" system:nodes; done

make_host control
./on control ip address add 10.200.0.1 dev lo # where the tests call the API, in either family
./on control ip address replace $api dev lo
./on control ip address add $api_service dev lo # pods reach the API even without kube-proxy
start control etcd --data-dir /var/lib/etcd --unsafe-no-fsync
start control kube-apiserver --etcd-servers http://127.0.0.1:2379 \
  --bind-address $anywhere --advertise-address $api --secure-port 443 --service-cluster-ip-range $services \
  --tls-cert-file tls.crt --tls-private-key-file tls.key --token-auth-file tokens.csv \
  --authorization-mode Node,RBAC --enable-admission-plugins NodeRestriction --allow-privileged \
  --service-account-issuer https://kubernetes.default.svc --service-account-key-file tls.crt \
  --service-account-signing-key-file tls.key --kubelet-client-certificate tls.crt \
  --kubelet-client-key tls.key --kubelet-preferred-address-types InternalIP --enable-aggregator-routing

# Each node is routed through the control host.
for n in $(seq "$nodes"); do
  h=node$n
  make_host "$h"
  ./on control ip -batch - <<END
link add $h type veth peer name eth0 netns $(<"$h/pid")
address add ${gateway_of/N/$n}/$prefix dev $h
link set $h up
route add ${pods_of/N/$n} via ${address_of/N/$n}
END
  ./on "$h" ip -batch - <<END
address add ${address_of/N/$n}/$prefix dev eth0
link set eth0 up
route add default via ${gateway_of/N/$n}
END
  mkdir "$h/cni"
  cat >"$h/cni/pods.conflist" <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "ptp",
 "ipam": {"type": "host-local", "subnet": "${pods_of/N/$n}", "routes": [{"dst": "$anywhere/0"}]}}]}
END
  cat >"$h/containerd.toml" <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:test"
restrict_oom_score_adj = true
disable_apparmor = true
enable_cdi = true
cni = { bin_dir = "$bin", conf_dir = "$state/$h/cni" }
containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
containerd.runtimes.crun = { runtime_type = "io.containerd.runc.v2", options = { BinaryName = "crun" } }
END
  cat >"$h/kubelet.yaml" <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {x509: {clientCAFile: "$state/ca.crt"}}
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
volumePluginDir: /var/lib/kubelet/volume-plugins
resolvConf: ""
failSwapOn: false
oomScoreAdj: $(</proc/self/oom_score_adj)
evictionHard: {memory.available: 100Mi}
imageGCHighThresholdPercent: 100 # images cannot be pulled again
END
  start "$h" containerd --config "$h/containerd.toml"
done

retry ./on control kubectl get --raw /readyz
common=(--kubeconfig admin.conf --leader-elect=false --secure-port 0)
start control kube-scheduler "${common[@]}"
# With no kubelet, nodes are only objects, and must not be marked as lost.
((nodes > 0)) || controllers='*,-node-lifecycle-controller'
start control kube-controller-manager "${common[@]}" --controllers "${controllers:-*}" --root-ca-file ca.crt \
  --service-account-private-key-file tls.key --flex-volume-plugin-dir /var/lib/volume-plugins
for n in $(seq "$nodes"); do
  h=node$n
  retry ./on "$h" ctr version
  start "$h" kubelet --config "$h/kubelet.yaml" --kubeconfig "$h.conf" --node-ip "${address_of/N/$n}"
  start "$h" kube-proxy --kubeconfig admin.conf --proxy-mode nftables \
    --cluster-cidr $pods --oom-score-adj "$(</proc/self/oom_score_adj)" --conntrack-max-per-core 0 \
    --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0
done

for n in $(seq "$nodes"); do retry ./on control kubectl wait --for condition=Ready "node/node$n"; done
retry ./on control kubectl get serviceaccount/default configmap/kube-root-ca.crt
