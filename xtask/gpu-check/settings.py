"""What the bundle runs for each family of kernels."""

# The RING_ATTENTION_TUNING that chooses each on an H100.
FAMILIES = {"mma": "hopper=0", "wgmma": "hopper=1"}

_BOTH = [
    "--dtype bf16 --heads 2 --head-dim 128 --causal --backward",
    "--dtype bf16 --heads 2 --head-dim 128 --backward",
    "--dtype f16 --heads 2 --head-dim 64 --causal --backward --batch 2 --dims bshd",
    "--dtype bf16 --heads 4 --kv-heads 1 --head-dim 128 --causal --documents 7 --backward",
    "--dtype bf16 --heads 2 --head-dim 64 --shared-prefix 104 --answers 4 --backward",
    "--dtype f16 --heads 2 --head-dim 128 --causal --window-left 150 --softcap 5 --sinks --backward",
]
# Flags of `ring-attention bench`.
JOBS = {
    "mma": [
        *_BOTH,
        "--dtype f32 --heads 2 --head-dim 64 --causal --backward",
        "--dtype bf16 --heads 2 --head-dim 256 --causal --backward",
        "--dtype f16 --heads 2 --head-dim 75 --alibi --dropout 0.1 --backward",
        "--dtype bf16 --heads 8 --kv-heads 2 --head-dim 128 --queries 1 --causal",
    ],
    "wgmma": _BOTH,
}
SANITIZED = f"--tokens 300 {_BOTH[0]}"

# Values of RING_ATTENTION_TUNING, for bf16 heads of 128.
SWEEP = {
    "mma": [
        "",
        "mma_forward_keys=32",
        "mma_forward_warps=4,mma_forward_warp_rows=16",
        "mma_forward_warps=8,mma_forward_warp_rows=16",
        "mma_forward_warps=8,mma_forward_warp_rows=16,mma_forward_keys=128",
        "mma_backward_warps=4",
        "mma_backward_queries=32",
        "mma_backward_stages=1",
    ],
    "wgmma": [
        "",
        "wgmma_forward_keys=64,wgmma_forward_stages=2",
        "wgmma_forward_keys=64,wgmma_forward_stages=4",
        "wgmma_spare=8",
    ],
}
