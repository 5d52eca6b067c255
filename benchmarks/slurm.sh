#!/usr/bin/env bash
# Runs the script of `launcher slurm` on a private single-node SLURM, through one requeue.
# Needs root, and Debian's slurm-wlm and munge. It touches no system configuration.
set -euo pipefail

work=$(mktemp -d)
chmod 755 "$work"
daemons=()
stop() {
    set +e
    scancel --user root 2> /dev/null
    # A step whose controller has gone would wait for it for ever.
    for _ in $(seq 60); do
        [ -n "$(squeue --noheader 2> /dev/null)" ] || break
        sleep 1
    done
    kill "${daemons[@]}" 2> /dev/null
    wait
    rm -rf "$work"
}
trap stop EXIT
export SLURM_CONF=$work/slurm.conf
host=$(hostname -s)

cat > "$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=$host(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
SlurmUser=root
AuthInfo=socket=$work/munge.socket,cred_expire=10
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
NodeName=$host NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=ALL Default=YES
CONF
echo CgroupPlugin=cgroup/v1 > "$work/cgroup.conf"
mkdir "$work/state" "$work/spool"
mungekey --create --keyfile "$work/munge.key"
munged --foreground --force --key-file "$work/munge.key" --socket "$work/munge.socket" \
    --pid-file "$work/munge.pid" --seed-file "$work/munge.seed" &> "$work/munge.log" &
daemons+=($!)
sleep 1
slurmctld -D &> "$work/slurmctld.log" &
daemons+=($!)
slurmd -D &> "$work/slurmd.log" &
daemons+=($!)

wait_for() {
    for _ in $(seq 600); do
        if eval "$1" &> /dev/null; then return; fi
        sleep 0.5
    done
    echo "gave up waiting for: $1"
    tail -n 20 "$work"/*.log
    exit 1
}
wait_for 'sinfo --noheader | grep idle'

python - "$work" <<'PYTHON'
import sys
from pathlib import Path

from benchmarks import materials

materials.random_llama("tiny", Path(sys.argv[1], "model"))
materials.python_topics(Path(sys.argv[1], "it's $data.txt"))
PYTHON
cd "$work"

# The run is far longer than its time limit, so SLURM's own warning has to stop it.
launcher slurm --time 2 --warning_seconds 45 --cpus_per_task 2 --output job.log \
    train "it's \$data.txt" --model model --profile shard_grad_op --max_length 32 \
    --max_steps 1000000 --output_dir run > job.sh
sbatch job.sh
wait_for 'grep "continuing from" job.log'
stopped_at=$(grep -oP 'stopped after step \K\d+' job.log)
wait_for "[ \$(wc -l < run/metrics.jsonl) -gt $stopped_at ]"
grep -v '^step' job.log
scontrol show job | grep -o 'Restarts=1'
grep -q "continuing from run/checkpoints/step-$stopped_at" job.log
echo "ok: warned, saved at step $stopped_at, requeued and resumed"
