"""Times Gloo on two ranks under mpirun, as `ring-attention bench-comm` times itself.

Arguments: SECONDS, then OP BYTES for each case. Prints each case's seconds per call.
"""

import os
import statistics
import sys
import time

import torch
import torch.distributed as dist

BATCHES = 20


def median_time(op: str, size: int, total: float) -> float:
    values, received = torch.ones(size // 4), torch.ones(size // 4)
    peer = 1 - dist.get_rank()

    def batch(calls: int) -> float:
        dist.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            if op == "all-reduce":
                dist.all_reduce(values)
            else:
                for request in (dist.irecv(received, peer), dist.isend(values, peer)):
                    assert request is not None
                    request.wait()
        seconds = torch.tensor([time.perf_counter() - start])
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        return float(seconds)

    calls = 1
    batch(1)
    while batch(calls) < total / BATCHES / 2:
        calls *= 2
    times: list[float] = []
    while sum(times) < total or len(times) < 3:
        times.append(batch(calls))
    return statistics.median(times) / calls


def main() -> None:
    rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
    meeting = f"file://{os.environ['PMIX_SERVER_TMPDIR']}/gloo"
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=2)
    for op, size in zip(sys.argv[2::2], sys.argv[3::2], strict=True):
        seconds = median_time(op, int(size), float(sys.argv[1]))
        if rank == 0:
            print(seconds)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
