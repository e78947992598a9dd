#!/bin/sh
# Checks the NCCL backend on this machine's GPUs. It needs NVIDIA's driver and NCCL: the system's,
# the one that COMM_NCCL_LIBRARY names, or one that pip has installed.
set -eu
cd "$(dirname "$0")"

if [ -z "${COMM_NCCL_LIBRARY:-}" ]; then
    find='import nvidia.nccl as n; print(list(n.__path__)[0] + "/lib/libnccl.so.2")'
    COMM_NCCL_LIBRARY=$(python3 -c "$find" 2>/dev/null || true)
fi
export COMM_NCCL_LIBRARY COMM_NCCL_HARDWARE=1 NCCL_SOCKET_IFNAME=lo

# The tests have up to three ranks. With fewer cards they share, which needs NCCL 2.30 or later.
cards=$(nvidia-smi -L 2>/dev/null | tee /dev/stderr | grep -c '^GPU' || true)
if [ "$cards" -lt 3 ]; then
    export NCCL_MULTI_RANK_GPU_ENABLE=1
fi

./ring-attention doctor
./ring-attention bench-comm --ranks 2 --backend nccl --seconds 0.5 \
    --op send-recv,all-reduce,all-gather,reduce-scatter,broadcast,all-to-all
./conformance --test-threads 1 --skip host::
./typed --test-threads 1 --skip on_stand_ins::
echo "All checks passed."
