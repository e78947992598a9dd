"""Running the bundle's programs against the clock, and what comes of a part."""

import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
# The exit status of a script that cannot run here, as in Automake.
SKIPPED = 77


class Failed(Exception):
    """A part has found a fault."""


class Skipped(Exception):
    """This machine lacks what a part needs."""


@dataclass(frozen=True)
class Command:
    words: Sequence[str]
    variables: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        words = (word.removeprefix(f"{FOLDER}/") for word in self.words)
        return " ".join([*(f"{k}={v}" for k, v in self.variables.items()), *words])


@dataclass(frozen=True)
class Outcome:
    command: Command
    # `None` if its time ran out.
    status: int | None
    output: str
    errors: str

    def check(self) -> str:
        """Its output, if it succeeded."""
        if self.status == 0:
            return self.output
        if self.status == SKIPPED:
            raise Skipped(self.errors.strip().splitlines()[-1])
        how = "ran out of time" if self.status is None else f"ended with {self.status}"
        lines = (self.output + self.errors).strip().splitlines()[-40:]
        raise Failed("\n    ".join([f"{self.command} {how}", *lines]))


def program(words: str, **variables: str) -> Command:
    return Command([str(FOLDER / "ring-attention"), *words.split()], variables)


def script(name: str, *words: str, **variables: str) -> Command:
    if importlib.util.find_spec("torch") is None:
        raise Skipped(f"{sys.executable} has no PyTorch: name one that has in PYTHON")
    return Command([sys.executable, "-u", str(FOLDER / name), *words], variables)


def run(command: Command, end: float) -> Outcome:
    """Runs it until the monotonic time `end` at most."""
    if time.monotonic() >= end:
        return Outcome(command, None, "", "")
    with subprocess.Popen(
        command.words,
        env=os.environ | command.variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            output, errors = process.communicate(timeout=end - time.monotonic())
            return Outcome(command, process.returncode, output, errors)
        except subprocess.TimeoutExpired:
            pass
        finally:
            # It leads a group of its own, with the ranks and compilers that it starts.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        return Outcome(command, None, *process.communicate())


def run_all(commands: Sequence[Command], end: float, least: int = 1) -> list[Outcome]:
    """Runs one on each core, and at `least` so many at once. Most compile kernels."""
    cores = min(len(os.sched_getaffinity(0)), 16)
    with ThreadPoolExecutor(max(cores, least)) as pool:
        return list(pool.map(lambda command: run(command, end), commands))
