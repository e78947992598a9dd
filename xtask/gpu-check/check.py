"""Checks and times the CUDA kernels on this machine, in under eight minutes.

Each part runs in processes of its own and has a time limit, so one that fails or hangs
does not stop the rest.
"""

import argparse
import json
import os
import re
import secrets
import shutil
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from processes import Command, Failed, Skipped, program, run, run_all, script
from settings import FAMILIES, JOBS, SANITIZED, SWEEP

SECONDS = 460
BENCH = "bench --device cuda --json --repeat 1"


class Check:
    """Each method that takes the monotonic time at which it must `end` is a part."""

    def __init__(self, rehearses: bool) -> None:
        self.rehearses = rehearses
        self.tokens = 200 if rehearses else 2100
        self.cards, self.families, self.nccl = 0, ["mma"], "no"
        self.staged_output: str | None = None

    def doctor(self, end: float) -> None:
        output = run(program("doctor"), end).check()
        facts = {line[:11].strip(): line[11:] for line in output.splitlines()}
        print(f"cuda  {facts['cuda']}\nnccl  {facts['nccl']}")
        if facts["cuda"].startswith("no"):
            raise Failed(facts["cuda"])
        self.cards, self.nccl = int(facts["cuda"].split()[0]), facts["nccl"]
        if "compute capability 9.0" in facts["cuda"]:
            self.families.append("wgmma")

    def _bench(self, family: str, job: str, tuning: str = "") -> Command:
        tuning = ",".join(filter(None, [FAMILIES[family], tuning]))
        words = f"{BENCH} --tokens {self.tokens} {job}"
        return program(words, RING_ATTENTION_TUNING=tuning)

    def _verify(self, jobs: list[tuple[str, Command]], end: float) -> None:
        """Each of the program's jobs compares itself with f64, and says what ran."""
        faults = []
        outcomes = run_all([command for _, command in jobs], end)
        for (family, command), outcome in zip(jobs, outcomes, strict=True):
            try:
                report = json.loads(outcome.check())
                if report["kernel"] != ("fma" if "f32" in command.words else family):
                    raise Failed(f"{command} ran {report['kernel']}: {outcome.errors}")
                flags = str(command).replace(f" ring-attention {BENCH}", "")
                print(f"{report['kernel']:6}error {report['max_error']:.1e}  {flags}")
            except Failed as fault:
                faults.append(str(fault))
        if faults:
            raise Failed("\n".join(faults))

    def exact(self, end: float) -> None:
        jobs = [(name, job) for name in self.families for job in JOBS[name]]
        self._verify([(name, self._bench(name, job)) for name, job in jobs], end)

    def pytorch(self, end: float) -> None:
        print(run(script("exact.py", "auto"), end).check(), end="")

    def sanitizer(self, end: float) -> None:
        roots = [os.environ.get("CUDA_HOME", "/usr/local/cuda"), sys.prefix]
        path = os.pathsep.join([*os.get_exec_path(), *(f"{it}/bin" for it in roots)])
        tool = shutil.which("compute-sanitizer", path=path)
        if tool is None:
            raise Skipped("compute-sanitizer is not on the PATH")
        commands = [
            Command(
                [tool, "--tool", name, "--error-exitcode", "9", *job.words],
                job.variables,
            )
            for name in ("memcheck", "racecheck", "synccheck")
            for family in self.families
            for job in [
                program(f"{BENCH} {SANITIZED}", RING_ATTENTION_TUNING=FAMILIES[family])
            ]
        ]
        faults = []
        for outcome in run_all(commands, end):
            try:
                print(outcome.check().splitlines()[-1], outcome.command)
            except Failed as fault:
                faults.append(str(fault))
        if faults:
            raise Failed("\n".join(faults))

    def _two_ranks(self, backend: str, end: float, own: list[dict[str, str]]) -> str:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = str(probe.getsockname()[1])
        job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        ranks = [
            script("exact.py", backend, RANK=str(rank), **job, **own[rank])
            for rank in range(2)
        ]
        first, second = run_all(ranks, end, least=2)
        # The rank that failed first is the one that does not merely report the other.
        outcomes = sorted([first, second], key=lambda it: "CommError" in it.errors)
        for outcome in outcomes:
            outcome.check()
        print(first.output, end="")
        return first.output

    def staged(self, end: float) -> None:
        self.staged_output = self._two_ranks("shm", end, [{}, {}])

    def over_nccl(self, end: float) -> None:
        version = re.search(r"NCCL (\d+)\.(\d+)", self.nccl)
        if self.nccl.startswith("no") or version is None:
            raise Skipped(self.nccl)
        own = [{"NCCL_SOCKET_IFNAME": "lo"} for _ in range(2)]
        if self.cards < 2 and (int(version[1]), int(version[2])) >= (2, 30):
            own = [it | {"NCCL_MULTI_RANK_GPU_ENABLE": "1"} for it in own]
        elif self.cards < 2:
            print(
                "This NCCL shares a card only between hosts, so the ranks pose as two."
            )
            own = [it | {"NCCL_HOSTID": f"rank-{n}"} for n, it in enumerate(own)]
        try:
            output = self._two_ranks("nccl", end, own)
        except Failed as fault:
            if self.cards < 2 and "cannot start NCCL" in str(fault):
                raise Skipped(f"NCCL does not share one card here: {fault}") from None
            raise
        if self.staged_output not in (None, output):
            raise Failed("the bits are not those of the staged route")

    def tiles(self, end: float) -> None:
        """It also compiles, on all cores, what the sweep will time."""
        job = "--dtype bf16 --heads 2 --head-dim 128 --causal --backward"
        jobs = [(name, tuning) for name in self.families for tuning in SWEEP[name]]
        self._verify([(name, self._bench(name, job, it)) for name, it in jobs], end)

    def _time(self, table: str, end: float) -> None:
        outcome = run(script("speed.py", table, *self.families), end)
        print(outcome.output, end="")
        replace(outcome, output="").check()

    def speed(self, end: float) -> None:
        self._time("peers", end)

    def sweep(self, end: float) -> None:
        self._time("sweep", end)

    def masks(self, end: float) -> None:
        self._time("masks", end)


def use_pytorchs_libraries() -> None:
    """The program is no part of Python, so it is told where they are."""
    for variable, pattern in {
        "RING_ATTENTION_NVRTC": "nvidia/*/lib/libnvrtc.so.*",
        "COMM_NCCL_LIBRARY": "nvidia/nccl/lib/libnccl.so.2",
    }.items():
        found = [path for root in sys.path for path in Path(root).glob(pattern)]
        if found:
            os.environ.setdefault(variable, str(max(found, key=lambda it: it.name)))


def main() -> int:
    check = Check(rehearses="--rehearse" in sys.argv)
    # The seconds that each may take, out of those that are left.
    parts: dict[str, tuple[Callable[[float], None], int]] = {
        "doctor": (check.doctor, 20),
        "exact": (check.exact, 60),
        "pytorch": (check.pytorch, 45),
        "speed": (check.speed, 45),
        "staged": (check.staged, 30),
        "nccl": (check.over_nccl, 40),
        "sanitizer": (check.sanitizer, 60),
        "tiles": (check.tiles, 40),
        "sweep": (check.sweep, 30),
        "masks": (check.masks, SECONDS),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(parts)}")
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="run tiny jobs with no hurry, under `cargo xtask simulate`",
    )
    chosen = parser.parse_args().parts
    if unknown := set(chosen) - set(parts):
        parser.error(f"there is no part {', '.join(unknown)}")

    use_pytorchs_libraries()
    os.environ["COMM_SECRET"] = secrets.token_hex(16)
    os.environ["GPU_CHECK_REHEARSES"] = "1" if check.rehearses else ""
    patience, start, verdicts = 20 if check.rehearses else 1, time.monotonic(), []
    with tempfile.TemporaryDirectory() as cache:
        os.environ.setdefault("RING_ATTENTION_KERNEL_CACHE", cache)
        for name, (part, seconds) in parts.items():
            if chosen and name not in ("doctor", *chosen):
                continue
            print(f"\n== {name}", flush=True)
            began, verdict, why = time.monotonic(), "passed", ""
            try:
                end = min(began + patience * seconds, start + patience * SECONDS)
                if began >= end:
                    raise Skipped("the time is used up")
                if name != "doctor" and not check.cards:
                    raise Skipped("there is no usable GPU")
                part(end)
            except Skipped as reason:
                verdict, why = "skipped", str(reason)
            except Failed as fault:
                verdict, why = "failed", str(fault)
            except Exception:
                verdict, why = "failed", traceback.format_exc()
            print(f"{verdict} {why}", flush=True)
            spent, first = time.monotonic() - began, why.partition("\n")[0]
            verdicts.append(f"{name:10}{verdict:8}{spent:5.0f} s  {first}".rstrip())
    print("\n== summary", *verdicts, sep="\n")
    return int(any(line[10:].startswith("failed") for line in verdicts))


if __name__ == "__main__":
    sys.exit(main())
