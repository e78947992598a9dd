"""Runs a test's function on several processes, under a watchdog."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

import ring_attention as ra

# Each rank is forked from a server that has done the slow imports.
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["ring_attention._transformers.install", "pytest"])


def _serve(rank, count, store, pipe, function, args):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
    torch.set_num_threads(1)
    try:
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=count)
        pipe.send((None, function(*args)))
    except BaseException:
        pipe.send((traceback.format_exc(), None))


def on_processes(count, function, *args, seconds=500):
    """What `function(*args)` returns on each process of a Gloo job, or `None` for one that was killed."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        pipes = []
        for rank in range(count):
            reader, writer = context.Pipe(duplex=False)
            process = context.Process(
                target=_serve, args=(rank, count, f"{folder}/store", writer, function, args)
            )
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            writer.close()
            pipes.append(reader)

        results, end = {}, time.monotonic() + seconds
        while len(results) < count:
            ready = wait([pipe for pipe in pipes if pipe not in results], end - time.monotonic())
            assert ready, f"a rank hangs after {seconds} s"
            for pipe in ready:
                try:
                    fault, results[pipe] = pipe.recv()
                except EOFError:
                    fault, results[pipe] = None, None
                assert fault is None, f"on rank {pipes.index(pipe)}:\n{fault}"
        return [results[pipe] for pipe in pipes]


def _with_ring(function, args):
    with ra.Ring() as ring:
        function(ring, *args)
        dist.barrier()
    return True


def on_ring(count, function, *args):
    """Runs `function(ring, *args)` to its end on each rank."""
    assert on_processes(count, _with_ring, function, args) == [True] * count


def torchrun(folder, *words):
    """What two processes print, with `folder` as their home and their working directory."""
    launch = "-m torch.distributed.run --nproc-per-node=2 --local-addr=127.0.0.1 --rdzv-backend=c10d"
    command = [sys.executable, *launch.split(), "--rdzv-endpoint=127.0.0.1:0", *words]
    variables = os.environ | {"HOME": str(folder), "HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(command, cwd=folder, env=variables, stdout=subprocess.PIPE, text=True) as job:
        try:
            printed, _ = job.communicate(timeout=500)
        finally:
            # Unlike a kill, this has torchrun end its processes.
            job.terminate()
    assert job.returncode == 0
    return printed


def summed(x):
    x = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(x)
    return x


def assert_same_on_all_ranks(x):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, x.detach())
    assert all(torch.equal(other, x) for other in everyone)
