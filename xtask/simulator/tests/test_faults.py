"""Each fault is planted once, and must be caught in every schedule. Without it, the same kernel is right."""

import json
import re
from collections.abc import Callable, Iterator
from ctypes import c_int32
from pathlib import Path

import numpy as np
import pytest

from driver import Array, Stream, nvrtc

LastWords = Callable[[Callable[[], object]], str]
RACE = "a race in shared memory"
GLOBAL_RACE = "a race in global memory"
EARLY = "before the wait for its copy"
# By kernel, what each fault is, from number 1 on, and a pattern for the message that reports it.
# Which of its effects comes first may depend on the schedule.
FAULTS = {
    "exchange": {
        "read before barrier": RACE,
        "write before barrier": RACE,
        "two writers": RACE,
        "lanes": "__syncwarp",
    },
    "addresses": {
        "global beyond the end": "are out of bounds",
        "global misaligned": "are misaligned",
        "shared beyond the end": "out of bounds in shared memory",
        "shared misaligned": "are misaligned",
        "local beyond the end": "out of bounds in local memory",
    },
    "thread_copies": {
        "no commit": EARLY,
        "no wait": EARLY,
        "no barrier": f"{EARLY}|{RACE}",
        "later group": EARLY,
    },
    "barriers": {"no arrival": "a deadlock", "two counts": "warps disagree"},
    "matrices": {"half a warp": "only the lanes 0xffff", "misaligned row": "misaligned in shared memory"},
    "bulk_loads": {
        "no barrier after init": f"no mbarrier is initialised|{RACE}",
        "too many bytes expected": "a deadlock",
        "too few bytes expected": f"{EARLY}|a deadlock",
        "no wait": f"{EARLY}|{RACE}",
        "stale parity": f"{EARLY}|{RACE}|a deadlock",
        "stage refilled too soon": f"{EARLY}|{RACE}|a deadlock",
        "ends in flight": "ends before the wait for a bulk load",
    },
    "bulk_stores": {
        "no proxy fence": "a missing proxy fence",
        "another lane waits": "which a bulk store of warp 0 may still be reading",
        "ends in flight": "ends before the wait for a bulk store",
    },
    "warpgroup": {
        "no proxy fence": "a missing proxy fence",
        "tile off its swizzle": "misaligned for its swizzle",
        "three warps": "a deadlock",
        "no fence": "a missing `wgmma.fence`",
        "sums written after the fence": "a missing `wgmma.fence`",
        "operand overwritten": "an operand is overwritten in flight",
        "no commit": "an accumulator is touched in flight",
        "sums touched": "an accumulator is touched in flight",
        "tile overwritten": "which the wgmma of warpgroup 0 may still be reading",
    },
    "registers": {"too few set free": "a deadlock"},
    "turns": {
        "waits for later blocks": "a deadlock",
        "waits in vain, with a limit": "a trap",
        "no acquire": GLOBAL_RACE,
        "no release": GLOBAL_RACE,
        "no barrier before the release": GLOBAL_RACE,
        "no barrier between warps": GLOBAL_RACE,
    },
}


def run(kernel: str, fault: int) -> Array:
    stream = Stream()
    ones, out = stream.upload(np.ones(128, np.uint32)), stream.allocate(4 * 129)
    blocks, threads = 20 if kernel in ("turns", "sums") else 1, 384 if kernel == "registers" else 128
    stream.launch(nvrtc("faults.cu"), kernel, [c_int32(fault), ones, out], blocks, threads, shared=4096)
    return stream.download(out, [128], np.uint32)


@pytest.fixture
def schedules(monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    # The processes that fail inherit the PTX.
    nvrtc("faults.cu")

    def each() -> Iterator[None]:
        for seed, completion in enumerate(["early", "late", "mixed"] * 2):
            monkeypatch.setenv("SIMULATOR_COMPLETION", completion)
            monkeypatch.setenv("SIMULATOR_SEED", str(seed))
            yield

    return each()


@pytest.mark.parametrize("kernel", FAULTS)
def test_without_a_fault_it_is_right(kernel: str, schedules: Iterator[None]) -> None:
    for _ in schedules:
        assert (run(kernel, 0) == 1).all()


@pytest.mark.parametrize(
    ("kernel", "fault"), [(kernel, fault) for kernel, faults in FAULTS.items() for fault in faults]
)
def test_it_is_caught(kernel: str, fault: str, schedules: Iterator[None], last_words: LastWords) -> None:
    for _ in schedules:
        message = last_words(lambda: run(kernel, 1 + list(FAULTS[kernel]).index(fault)))
        assert re.search(f"{kernel}: .*({FAULTS[kernel][fault]})", message), message


@pytest.mark.parametrize("fault", [1, 2], ids=["shared", "global"])
def test_memory_that_nothing_has_written_is_nan(fault: int) -> None:
    assert (run("unwritten", 0) == 1).all()
    out = run("unwritten", fault)
    assert np.isnan(out.view(np.float32)).all() and np.isnan(out.view(np.float16)).all()


@pytest.mark.parametrize(("step", "passes"), [(0, 1), (1, 1), (2, 2), (3, 1), (8, 8), (32, 32)])
def test_bank_conflicts_are_counted(
    step: int, passes: int, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("SIMULATOR_LOG", str(tmp_path / "log"))
    run("banks", step - 1)
    launch = json.loads((tmp_path / "log").read_text())
    [loop] = launch["loops"]
    # One warp stores, and four warps load ten times.
    assert (launch["kernel"], launch["bank_conflicts"]) == ("banks", 41 * (passes - 1))
    assert (loop["iterations"], loop["conflicts"]) == (40, 40 * (passes - 1))


@pytest.mark.parametrize(("fault", "unordered"), [(0, 0), (1, 19 * 32)])
def test_sums_in_no_fixed_order_are_counted(
    fault: int, unordered: int, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("SIMULATOR_LOG", str(tmp_path / "log"))
    run("sums", fault)
    assert json.loads((tmp_path / "log").read_text())["unordered_sums"] == unordered
