#!/usr/bin/env bash
# Runs the script of `launcher slurm` on a private SLURM of two nodes, through a requeue.
# Each node has its own network namespace, host name and Debian's hosts file.
# Needs root, and Debian's slurm-wlm, munge and iproute2. It touches no system configuration.
set -euo pipefail

work=$(mktemp -d)
chmod 755 "$work"
daemons=()
space=fsdp-slurm-$$
# on NODE COMMAND...: becomes that command, on that node.
on() {
    local node=$1
    shift
    exec nsenter --net="/run/netns/$space-$node" unshare --uts --mount bash -c \
        'hostname "$0" && mount --bind "$1" /etc/hosts && shift && exec "$@"' \
        "$node" "$work/hosts-$node" "$@"
}
client() { (on node1 "$@"); }
stop() {
    set +e
    client scancel --user root 2> /dev/null
    # A step whose controller has gone would wait for it for ever.
    for _ in $(seq 60); do
        [ -n "$(client squeue --noheader 2> /dev/null)" ] || break
        sleep 1
    done
    kill "${daemons[@]}" 2> /dev/null
    wait
    ip netns delete "$space-node1"
    ip netns delete "$space-node2"
    rm -rf "$work"
}
trap stop EXIT
export SLURM_CONF=$work/slurm.conf

ip netns add "$space-node1"
ip netns add "$space-node2"
ip -n "$space-node1" link add wire type veth peer name wire netns "$space-node2"
for n in 1 2; do
    ip -n "$space-node$n" address add "10.78.0.$n/24" dev wire
    ip -n "$space-node$n" link set lo up
    ip -n "$space-node$n" link set wire up
    printf '127.0.0.1 localhost\n127.0.1.1 node%s\n10.78.0.%s node%s\n' \
        "$n" $((3 - n)) $((3 - n)) > "$work/hosts-node$n"
done

cat > "$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=node1(10.78.0.1)
SlurmctldPort=16817
SlurmdPort=16818
SlurmUser=root
AuthInfo=socket=$work/munge.socket,cred_expire=10
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool-%n
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
NodeName=node[1-2] NodeAddr=10.78.0.[1-2] CPUs=2
PartitionName=main Nodes=ALL Default=YES
CONF
echo CgroupPlugin=cgroup/v1 > "$work/cgroup.conf"
mkdir "$work/state" "$work"/spool-node{1,2}
mungekey --create --keyfile "$work/munge.key"
munged --foreground --force --key-file "$work/munge.key" --socket "$work/munge.socket" \
    --pid-file "$work/munge.pid" --seed-file "$work/munge.seed" &> "$work/munge.log" &
daemons+=($!)
sleep 1
on node1 slurmctld -D &> "$work/slurmctld.log" &
daemons+=($!)
for node in node1 node2; do
    on "$node" slurmd -D &> "$work/slurmd-$node.log" &
    daemons+=($!)
done

wait_for() {
    for _ in $(seq 600); do
        if eval "$1" &> /dev/null; then return; fi
        sleep 0.5
    done
    echo "gave up waiting for: $1"
    tail -n 20 "$work"/*.log
    exit 1
}
wait_for '[ "$(client sinfo --noheader --format "%D %t")" = "2 idle" ]'

python - "$work" <<'PYTHON'
import sys
from pathlib import Path

from benchmarks import materials

materials.random_llama("tiny", Path(sys.argv[1], "model"))
materials.python_topics(Path(sys.argv[1], "it's $data.txt"))
PYTHON
cd "$work"

echo 'echo "set up on $(hostname)"' > setup.sh

# The run is far longer than its time limit, so SLURM's own warning has to stop it.
launcher slurm --nodes 2 --time 3 --warning_seconds 60 --exclusive --comment 'a #1 | job' \
    --setup setup.sh --output job.log \
    train "it's \$data.txt" --model model --profile shard_grad_op --num_processes 2 \
    --device cpu --max_length 32 --max_steps 1000000 --output_dir run > job.sh
client sbatch job.sh
wait_for 'grep "continuing from" job.log'
stopped_at=$(grep -oP 'stopped after step \K\d+' job.log)
wait_for "[ \$(wc -l < run/metrics.jsonl) -gt $stopped_at ]"
grep -v '^step' job.log
client scontrol show job > job.txt
grep -q 'Restarts=1' job.txt
grep -q 'Comment=a #1 | job' job.txt
grep -q 'set up on node1' job.log
grep -q "continuing from run/checkpoints/step-$stopped_at" job.log
python - <<'PYTHON'
import json

run = json.load(open("run/run.json"))
assert run["settings"]["num_machines"]["value"] == 2
assert abs(run["observed"]["parameter_share"] - 0.5) < 0.02
PYTHON
echo "ok: sharded over two nodes, warned, saved at step $stopped_at, requeued and resumed"
client scancel --user root

# The same for TRL's own script, as installed.
mkdir rows
seq -f '{"text": "row number %g"}' 500 > rows/train.jsonl
launcher slurm --nodes 2 --time 3 --warning_seconds 60 --exclusive --output trl.log \
    run --profile shard_grad_op --num_processes 2 --device cpu -m trl.scripts.sft \
    --model_name_or_path model --dataset_name rows --output_dir trl --max_steps 1000000 \
    --save_strategy no --logging_steps 1 --disable_tqdm true > trl.sh
client sbatch trl.sh
wait_for 'grep "continuing from" trl.log'
stopped_at=$(grep -oP 'stopped with a checkpoint of step \K\d+' trl.log)
wait_for "[ \$(wc -l < trl/metrics.jsonl) -gt $stopped_at ]"
grep -q "continuing from trl/checkpoint-$stopped_at" trl.log
grep -q 'SHARD_GRAD_OP on 2 CPU ranks.*verified' trl.log
echo "ok: TRL's script was warned, saved at step $stopped_at, requeued and resumed"
client scancel --user root

# A command that is typed into srun's shell starts its own ranks.
typed="launcher train it*.txt --model model --use_fsdp --max_steps 2 --output_dir typed; exit"
client timeout 200 script --quiet --return --command 'srun -N 1 -n 2 --pty bash --norc' \
    typed.log <<< "$typed" > /dev/null
grep -q '"status": "succeeded"' typed/run.json
echo "ok: trained from srun's shell"
