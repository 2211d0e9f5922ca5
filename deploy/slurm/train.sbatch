#!/bin/bash
# Trains under Braid, with one torchrun a node: sbatch --nodes=8 train.sbatch train.py [ARGUMENT...]
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
set -euo pipefail
: "${1:?give the script to train with, as in: sbatch train.sbatch train.py}"

# Each node's exporter reads this folder, which the .deb makes.
node_records=/var/lib/braid/records
if [[ -w $node_records ]]; then
    export NCCL_BRAID_RECORD_DIR=${NCCL_BRAID_RECORD_DIR-$node_records}
fi

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
started=$(date +%s)
status=0
# Unbound, torchrun's ranks and Braid's workers can use all of the job's CPUs.
# shellcheck disable=SC2016 # each node's shell expands its own number and GPUs
srun --kill-on-bad-exit --cpu-bind=none \
    sh -c 'exec braid run -- torchrun --node-rank="$SLURM_NODEID" --nproc-per-node="$SLURM_GPUS_ON_NODE" "$@"' sh \
    --nnodes="${#nodes[@]}" --master-addr="${nodes[0]}" "$@" || status=$?

# The records are on the nodes, which the job is about to lose.
if ((status)) && [[ ${NCCL_BRAID_RECORD_DIR-} == "$node_records" ]]; then
    kept=$PWD/braid-records-$SLURM_JOB_ID
    mkdir -p "$kept"
    srun find "$node_records" -name '*.braid' -user "$UID" -newermt "@$started" -exec cp -t "$kept" {} + || true
    braid postmortem "$kept" || true
fi
exit "$status"
