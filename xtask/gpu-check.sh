#!/bin/sh
# Checks and times the kernels on this machine's GPU, through Vulkan; then checks the NCCL backend.
# That needs NVIDIA's driver and NCCL: the system's, the one that COMM_NCCL_LIBRARY names, or one that
# pip has installed. JOB replaces the sizes of the benchmark.
set -eu
cd "$(dirname "$0")"

if [ -z "${COMM_NCCL_LIBRARY:-}" ]; then
    find='import nvidia.nccl as n; print(list(n.__path__)[0] + "/lib/libnccl.so.2")'
    COMM_NCCL_LIBRARY=$(python3 -c "$find" 2>/dev/null || true)
fi
export COMM_NCCL_LIBRARY COMM_NCCL_HARDWARE=1 NCCL_SOCKET_IFNAME=lo

cards=$(nvidia-smi -L 2>/dev/null | tee /dev/stderr | grep -c '^GPU' || true)

facts=$(./ring-attention doctor)
echo "$facts"

# A failure in one part does not keep the others from running.
failed=
part() {
    echo "\$ $*"
    "$@" || failed="$failed
  $*"
}

part ./ring_attention_engine --test-threads 1 gpu::
part ./ring_attention --test-threads 1 gpu::
part ./gpu trains

# Burn's attention holds every score, so it gets a smaller job.
if python3 -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' 2>/dev/null; then
    peer="python3 gpu_attention.py" sizes="--tokens 16384 --heads 16 --head-dim 128"
else
    peer="./ring-attention bench --device wgpu --baseline" sizes="--tokens 4096 --heads 16 --head-dim 128"
fi
for job in "--dtype bf16" "--dtype bf16 --causal" "--dtype f16 --causal --backward"; do
    for program in "./ring-attention bench --device wgpu" "$peer"; do
        # shellcheck disable=SC2086
        part $program ${JOB:-$sizes} $job --repeat 5
    done
done

if echo "$facts" | grep -q '^nccl  *the libraries load'; then
    # Two processes may share a card, with NCCL 2.30 or later. Ranks that are threads need one each.
    sharing=$((cards < 2))
    part env NCCL_MULTI_RANK_GPU_ENABLE=$sharing ./ring-attention bench-comm --ranks 2 --backend nccl \
        --seconds 0.5 --op send-recv,all-reduce,all-gather,reduce-scatter,broadcast,all-to-all
    if [ "$cards" -lt 2 ]; then
        part ./typed two_processes_may_share_a_card
    elif [ "$cards" -lt 3 ]; then
        part ./typed --test-threads 1 --skip on_stand_ins:: --skip share_a_card --skip subgroups
    else
        part ./typed --test-threads 1 --skip on_stand_ins:: --skip share_a_card
        part ./conformance --test-threads 1 --skip host::
    fi
    verdict="All checks passed."
else
    verdict="The kernels' checks passed. NCCL does not load, and was not checked."
fi

if [ -n "$failed" ]; then
    echo "These failed:$failed"
    exit 1
fi
echo "$verdict"
