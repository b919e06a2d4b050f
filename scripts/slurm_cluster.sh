#!/bin/bash
# Runs a command beside a real two-node SLURM cluster, in network, mount and process namespaces of its own: nothing
# leaves them, and everything ends with the command. Needs root, and Debian's slurm-wlm, munge and iproute2.
#
#   scripts/slurm_cluster.sh sinfo
#
# Exit status 77 means that the cluster cannot start here.
set -eu

if [ -z "${INSIDE_TEST_CLUSTER:-}" ]; then
  for program in slurmctld slurmd munged unshare ip; do
    command -v "$program" >/dev/null || { echo "$program is not installed" >&2; exit 77; }
  done
  namespaces=(unshare --net --pid --uts --fork --mount-proc --kill-child)
  "${namespaces[@]}" true 2>/dev/null || { echo "creating namespaces needs root" >&2; exit 77; }
  INSIDE_TEST_CLUSTER=1 exec "${namespaces[@]}" bash "$0" "$@"
fi

state=$(mktemp -d)
trap 'rm -rf "$state"' EXIT
chmod 755 "$state"
export SLURM_CONF=$state/slurm.conf
hostname localhost
ip link set lo up
# SLURM resolves no IPv4 address on a host whose only one is 127.0.0.1.
ip address add 127.0.0.2/8 dev lo

cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$state/munge.socket,cred_expire=10
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/spool-%n
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd-%n.pid
SlurmctldLogFile=$state/slurmctld.log
SlurmdLogFile=$state/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=10
GresTypes=gpu
NodeName=node1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17001 CPUs=4 RealMemory=4000 Gres=gpu:2
NodeName=node2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17002 CPUs=4 RealMemory=4000 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP
CONF
# Stand-ins for the GPUs' device files. SLURM allocates and binds them as it would real ones.
ln -s /dev/null "$state/gpu0" && ln -s /dev/zero "$state/gpu1"
echo "Name=gpu File=$state/gpu[0-1] Flags=nvidia_gpu_env" >"$state/gres.conf"

mkdir "$state"/{controller,spool-node1,spool-node2}
(umask 077 && head -c 128 /dev/urandom >"$state/munge.key")
munged --force --key-file="$state/munge.key" --socket="$state/munge.socket" --pid-file="$state/munge.pid" \
  --log-file="$state/munge.log" --seed-file="$state/munge.seed"
slurmctld
slurmd -N node1
slurmd -N node2

for _ in $(seq 60); do
  if [ "$(sinfo --noheader --states=idle --format=%D 2>/dev/null)" = 2 ]; then
    "$@"
    exit
  fi
  sleep 0.5
done
tail "$state"/*.log >&2
exit 77
