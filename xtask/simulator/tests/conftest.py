import faulthandler
import multiprocessing
import resource
import signal
from collections.abc import Callable

import pytest

from driver import Stream


@pytest.fixture
def stream() -> Stream:
    return Stream()


@pytest.fixture
def last_words(capfd: pytest.CaptureFixture[str]) -> Callable[[Callable[[], object]], str]:
    """Runs work in a process of its own, which must fail, and gives what that has printed."""

    def quietly(work: Callable[[], object]) -> None:
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        work()

    def run(work: Callable[[], object]) -> str:
        process = multiprocessing.get_context("fork").Process(target=quietly, args=[work], daemon=True)
        process.start()
        process.join()
        assert process.exitcode in (-signal.SIGABRT, 1)
        return capfd.readouterr().err

    return run
