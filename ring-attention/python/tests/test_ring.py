"""Forming a ring, and what happens when a rank dies, disagrees, forks or is interrupted."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import on_processes, on_ring, torchrun
from test_attention import inputs

import ring_attention as ra
from ring_attention import _rendezvous


def call(ring, **options):
    attention = ring.prepare(12, **options)
    return attention(*(attention.shard(x, 2).requires_grad_() for x in inputs(12)))


def rings_of_groups():
    groups = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
    with pytest.raises(ValueError, match="not a process group that has this rank"):
        ra.Ring(groups[1 - dist.get_rank() % 2])
    with ra.Ring(groups[dist.get_rank() % 2]) as ring:
        return ring.rank, ring.prepare(2).gather(torch.tensor([dist.get_rank()]), 0).tolist()


def test_a_ring_has_the_ranks_of_its_group():
    assert on_processes(4, rings_of_groups) == [(0, [0, 2]), (0, [1, 3]), (1, [0, 2]), (1, [1, 3])]


def as_if_on_other_hosts(home):
    os.environ["HOME"] = home
    _rendezvous._network = lambda: str(dist.get_rank())
    sent = []
    for _ in ("by the group's interface", "by the route to MASTER_ADDR"):
        with ra.Ring(backend="tcp") as ring:
            call(ring)
            sent.append(ring.stats().bytes_sent)
        os.environ.pop("GLOO_SOCKET_IFNAME", None)
    os.environ["COMM_INTERFACE"] = "nothing0"
    with pytest.raises(ra.CommError, match="COMM_INTERFACE is 'nothing0'"):
        ra.Ring()
    return all(sent)


def test_ranks_on_other_hosts_need_no_key_file_and_no_port(tmp_path):
    assert on_processes(2, as_if_on_other_hosts, str(tmp_path)) == [True, True]
    assert not list(tmp_path.iterdir())


def test_without_a_group_it_joins_the_launchers_job(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        "import ring_attention as ra, torch\n"
        "attention = ra.Ring().prepare(2)\n"
        "print(attention.gather(attention.positions, 0).tolist())\n"
    )
    assert torchrun(tmp_path, script).count("[0, 1]") == 2


def lose_a_rank(backend, path):
    ring = ra.Ring(backend=backend)
    call(ring)
    if ring.rank == 1:
        # Like a loader's worker, it outlives its parent.
        multiprocessing.get_context("fork").Process(target=time.sleep, args=(5,)).start()
    dist.barrier()
    if ring.rank == 1:
        time.sleep(0.3)
        path.write_text(str(time.time()))
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(ra.CommError, match="rank 1 "):
        call(ring)
    return time.time() - float(path.read_text())


@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_a_killed_rank_is_named_on_the_others_within_a_second(backend, tmp_path):
    first, killed, last = on_processes(3, lose_a_rank, backend, tmp_path / "killed")
    assert killed is None
    assert max(first, last) < 1


def use_in_workers(ring):
    def collate(tokens):
        with pytest.raises(ra.CommError, match="a forked process"):
            call(ring)
        own = ring.prepare(len(tokens)).shard(torch.tensor(tokens), 0)
        ring.close()
        return own

    torch.set_num_threads(2)
    call(ring)
    loader = torch.utils.data.DataLoader(
        range(4), batch_size=4, collate_fn=collate, num_workers=1, multiprocessing_context="fork"
    )
    assert ring.prepare(4).gather(*loader, 0).tolist() == [0, 1, 2, 3]

    held = [ra.Ring()]
    call(held[0])
    child = multiprocessing.get_context("fork").Process(target=held.clear)
    child.start()
    child.join(30)
    assert child.exitcode == 0
    call(held[0])


def test_forked_workers_can_shard_and_leave_the_ring_whole():
    on_ring(2, use_in_workers)


def interrupt_a_wait():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    ring, heard = ra.Ring(), []
    if ring.rank == 0:
        signal.signal(signal.SIGUSR1, lambda *_: heard.append("another signal"))
        # These threads can run only because the GIL is released.
        threading.Timer(0.2, signal.raise_signal, [signal.SIGUSR1]).start()
        threading.Timer(1.0, signal.raise_signal, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            call(ring)
    dist.barrier()
    with pytest.raises(ra.CommError, match="rank 0 gave up: it was interrupted"):
        call(ring)
    return heard


def test_ctrl_c_ends_a_wait_and_other_signals_do_not():
    assert on_processes(2, interrupt_a_wait, seconds=100) == [["another signal"], []]


def interrupt_a_computation():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    rows, attention = torch.randn(1, 1, 2**20, 16), ra.Ring().prepare(2**20)
    threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        attention(rows, rows, rows)
    return True


def test_ctrl_c_ends_a_long_computation():
    assert on_processes(1, interrupt_a_computation, seconds=100) == [True]


def disagree():
    with ra.Ring() as ring, pytest.raises(ra.CommError, match="causal"):
        call(ring, causal=ring.rank == 0)

    with ra.Ring() as ring, pytest.raises(ra.CommError if ring.rank else ValueError):
        call(ring) if ring.rank else ring.prepare(12)(None, None, None)

    with ra.Ring() as ring, pytest.raises(ra.CommError, match="the backward pass of call"):
        [call(ring), call(ring)][ring.rank].sum().backward()

    with pytest.raises((ra.CommError, KeyError), match="no such key"), ra.Ring() as ring:
        call(ring) if ring.rank else {}["no such key"]

    with ra.Ring(deadline=0.5) as ring:
        if ring.rank == 0:
            with pytest.raises(ra.CommError, match=r"waited 0\.5 s for rank 1"):
                call(ring)
        dist.barrier()
    return True


def test_ranks_that_make_different_calls_all_get_an_error():
    assert on_processes(2, disagree) == [True, True]


def test_a_closed_ring_and_bad_settings_are_errors():
    with ra.Ring() as ring:
        assert (ring.rank, ring.world_size) == (0, 1)
    ring.close()
    with pytest.raises(ra.CommError):
        call(ring)
    for settings in ({"backend": "mpi"}, {"timeout": -1}, {"deadline": float("nan")}):
        with pytest.raises(ValueError, match=next(iter(settings))):
            ra.Ring(**settings)


def count_threads(ring):
    def names():
        tasks = os.listdir("/proc/self/task")
        return [
            name
            for task in tasks
            if "attention-" in (name := Path(f"/proc/self/task/{task}/comm").read_text())
        ]

    call(ring)
    assert not names()
    torch.set_num_threads(3)
    call(ring)
    while len(names()) < 2:
        time.sleep(0.01)
    assert len(names()) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_its_threads_follow_pytorchs():
    on_ring(1, count_threads)
