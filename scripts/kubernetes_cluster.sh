#!/bin/bash
# Runs a command beside a real etcd, kube-apiserver and Job controller, in network, mount and process namespaces of its
# own: nothing leaves them, and everything ends with the command. There is no scheduler and no kubelet.
# Needs root, iproute2, openssl, and on the PATH conda-forge's kubernetes-server, kubernetes-client and etcd.
#
#   scripts/kubernetes_cluster.sh kubectl version
#
# Exit status 77 means that the cluster cannot start here.
set -eu

if [ -z "${INSIDE_TEST_KUBERNETES:-}" ]; then
  for program in etcd kube-apiserver kube-controller-manager kubectl openssl unshare ip; do
    command -v "$program" >/dev/null || { echo "$program is not installed" >&2; exit 77; }
  done
  namespaces=(unshare --net --pid --uts --fork --mount-proc --kill-child)
  "${namespaces[@]}" true 2>/dev/null || { echo "creating namespaces needs root" >&2; exit 77; }
  INSIDE_TEST_KUBERNETES=1 exec "${namespaces[@]}" bash "$0" "$@"
fi

state=$(mktemp -d)
trap 'rm -rf "$state"' EXIT
unset {HTTP,HTTPS,ALL}_PROXY {http,https,all}_proxy
export KUBECONFIG=$state/config KUBECACHEDIR=$state/cache
ip link set lo up

token=$(openssl rand -hex 16)
echo "$token,admin,admin,system:masters" >"$state/tokens.csv"
openssl genrsa -out "$state/accounts.key" 2048 2>/dev/null
cat >"$KUBECONFIG" <<CONFIG
apiVersion: v1
kind: Config
clusters: [{name: test, cluster: {server: "https://127.0.0.1:16443", certificate-authority: $state/apiserver.crt}}]
users: [{name: admin, user: {token: "$token"}}]
contexts: [{name: test, context: {cluster: test, user: admin}}]
current-context: test
CONFIG

etcd --data-dir "$state/etcd" --listen-peer-urls http://127.0.0.1:23800 \
  --listen-client-urls http://127.0.0.1:23790 --advertise-client-urls http://127.0.0.1:23790 &>"$state/etcd.log" &
kube-apiserver --etcd-servers=http://127.0.0.1:23790 --cert-dir="$state" --token-auth-file="$state/tokens.csv" \
  --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port=16443 --endpoint-reconciler-type=none \
  --service-account-key-file="$state/accounts.key" --service-account-signing-key-file="$state/accounts.key" \
  --service-account-issuer=https://127.0.0.1 --service-cluster-ip-range=10.0.0.0/24 \
  --disable-admission-plugins=ServiceAccount &>"$state/apiserver.log" &

for _ in $(seq 120); do
  if kubectl get namespace default &>/dev/null; then
    kube-controller-manager --kubeconfig="$KUBECONFIG" --controllers=job,garbagecollector --leader-elect=false \
      --secure-port=0 &>"$state/controller.log" &
    "$@"
    exit
  fi
  sleep 0.5
done
tail "$state"/*.log >&2
exit 77
