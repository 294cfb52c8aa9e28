#!/usr/bin/env bash
# Runs `srun` and examples/train.sbatch on a one-node Slurm of its own, and compares the weights
# with a plain run's. Needs root. The daemons live in namespaces that end with this script.
source "$(dirname "$0")/../common.sh"

if [ "${1:-}" != --inside ]; then
    needs apt build
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    timeout --signal KILL 300 unshare --net --uts --pid --mount-proc --kill-child \
        bash .ci/tier2/slurm.sh --inside "$work"
    exit
fi

PATH=$built:$PATH
example=$PWD/examples/train.sbatch
cd "$2"
trap '[ $? = 0 ] || tail -n 20 ./*.log ./*.out' EXIT
hostname localhost
ip link set lo up
# Without an address besides loopback's, the resolver gives Slurm no IPv4 address at all.
ip link add eth0 up type bridge
ip address add 192.0.2.1/24 dev eth0

export SLURM_CONF=$PWD/slurm.conf
cat >slurm.conf <<CONF
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
AuthInfo=socket=$PWD/munge.socket
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/slurmd.pid
ProctrackType=proctrack/linuxproc
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=16
PartitionName=all Nodes=ALL Default=YES
CONF
mkdir state spool
mungekey --keyfile munge.key
munged --force --key-file "$PWD/munge.key" --socket "$PWD/munge.socket" \
    --pid-file "$PWD/munge.pid" --seed-file "$PWD/munge.seed" --log-file "$PWD/munge.log"
slurmctld -D >slurmctld.log 2>&1 &
slurmd -D >slurmd.log 2>&1 &

passed=0
# Usage: check NAME INSTANCES < the output of a job
check() {
    local result
    result=$(grep '^{' | tail -n 1)
    [[ $result == *"$weights"* && $result =~ \"instances\":\ ?$2[,}] ]] ||
        { echo "$1: expected $weights from $2 instances, got: $result"; exit 1; }
    passed=$((passed + 1))
}

training=(--num-replicas 8 train --json)
weights=$(poprun-rs "${training[@]}" 2>plain.log | tail -n 1 | grep -oE '[0-9a-f]{64}')

srun --ntasks 3 poprun-rs "${training[@]}" >srun.out 2>srun.log
check srun 3 <srun.out

srun --ntasks 2 poprun-rs env poprun-rs "${training[@]}" >program.out 2>program.log
check "srun around any program" 2 <program.out

# `script` gives srun a terminal. With --pty, every task runs a command, but only task 0 a typed one.
script -qec "srun --ntasks 2 --pty poprun-rs ${training[*]}" /dev/null </dev/null | tr -d '\r' >pty.out
check "srun --pty" 2 < <(grep -o '{.*' pty.out)
printf 'poprun-rs %s >typed.out 2>typed.log\nexit\n' "${training[*]}" |
    script -qec "srun --ntasks 4 --pty bash --norc" /dev/null >shell.log
check "a command typed in a step's shell" 1 <typed.out

sbatch --quiet --wait --nodes 1 --output example.out "$example"
check "the example" 4 <example.out

sbatch --quiet --wait --ntasks 2 --output batch.out --wrap "poprun-rs ${training[*]}"
check "a batch script, which is no step" 1 <batch.out

echo "slurm: $passed passed, 0 failed"
