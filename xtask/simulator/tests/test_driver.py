"""The driver refuses what a card's would, and catches streams that do not wait for each other."""

import ctypes
from collections.abc import Callable
from ctypes import c_int32, c_size_t, c_uint64
from typing import Any

import numpy as np
import pytest

from driver import DriverError, Stream, call, made, nvrtc, tensor_map

LastWords = Callable[[Callable[[], object]], str]
INVALID_VALUE, NO_BINARY_FOR_GPU = r"^1$", r"^209$"
KIB = 1024


def module(body: str = "", target: str = "sm_80") -> str:
    return f".version 8.0\n.target {target}\n.address_size 64\n.entry k() {{\n.reg .b32 r;\n{body}\n}}"


@pytest.mark.parametrize(
    ("instruction", "complaint"),
    [
        ("vabsdiff.u32.u32.u32 r, r, r;", "this instruction is not simulated"),
        ("add.sat.s32 r, r, r;", "`.sat` is not simulated"),
        ("elect.sync r|_, -1;", "sm_80 does not have this instruction"),
    ],
)
def test_an_unknown_instruction_fails_at_load(
    instruction: str, complaint: str, last_words: LastWords
) -> None:
    def load() -> None:
        Stream()
        made("cuModuleLoadData", module(instruction).encode())

    assert f"k: line 6 of the PTX: {complaint}: {instruction}" in last_words(load)


@pytest.mark.parametrize(("arch", "target"), [("sm_80", "sm_90"), ("sm_100", "sm_90a")])
def test_a_module_for_another_card_is_refused(
    arch: str, target: str, stream: Stream, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("SIMULATOR_ARCH", arch)
    stream.launch(module(), "k", [])
    with pytest.raises(DriverError, match=NO_BINARY_FOR_GPU):
        stream.launch(module(target=target), "k", [])


@pytest.mark.parametrize(
    ("arch", "most", "asks"),
    [("sm_90", 48, False), ("sm_90", 227, True), ("sm_80", 163, True), ("sm_86", 99, True)],
)
def test_shared_memory_has_limits(
    arch: str, most: int, asks: bool, stream: Stream, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("SIMULATOR_ARCH", arch)
    stream.launch(module(), "k", [], shared=most * KIB, asks_for_shared=asks)
    with pytest.raises(DriverError, match=INVALID_VALUE):
        stream.launch(module(), "k", [], shared=most * KIB + 1, asks_for_shared=asks)


@pytest.mark.parametrize(
    "change",
    [
        {"address": c_uint64(8)},
        {"shape": (0, 64)},
        {"strides": (136, 2)},
        {"box": (257, 64)},
        {"box": (8, 4), "swizzle": 0},
        {"box": (8, 128)},
    ],
    ids=str,
)
def test_a_tensor_map_is_checked(change: dict[str, Any], stream: Stream) -> None:
    layout = {
        "address": stream.allocate(KIB),
        "shape": (8, 64),
        "strides": (128, 2),
        "box": (8, 64),
        "swizzle": 3,
    }
    valid: dict[str, Any] = {"dtype": "fp16", **layout}
    tensor_map(**valid)
    with pytest.raises(DriverError, match=INVALID_VALUE):
        tensor_map(**valid | change)


@pytest.mark.parametrize("use", ["read", "write", "free"])
def test_another_stream_needs_an_event(use: str, last_words: LastWords) -> None:
    def work(waits: bool) -> None:
        first, second, event = Stream(), Stream(), made("cuEventCreate", 0)
        ones, out = first.upload(np.ones(128, np.uint32)), first.allocate(KIB)
        first.synchronize()
        first.launch(ptx, "exchange", [c_int32(0), ones, out], shared=KIB)
        # The kernel does not touch these bytes.
        second.download(c_uint64(out.value + 512), [128])
        call("cuEventRecord", event, first.handle)
        if waits:
            call("cuStreamWaitEvent", second.handle, event, 0)
        if use == "read":
            assert (second.download(out, [128], np.uint32) == 1).all()
        elif use == "write":
            call("cuMemsetD8Async", ones, 1, c_size_t(1), second.handle)
        else:
            call("standInDelay", second.handle, c_uint64(100))
            call("cuMemFreeAsync", ones, second.handle)
        second.synchronize()
        first.synchronize()

    ptx = nvrtc("faults.cu")
    work(waits=True)
    message = last_words(lambda: work(waits=False))
    assert "no event orders two streams" in message or (use == "free" and "out of bounds" in message)


def test_a_copy_into_pinned_memory_comes_when_its_stream_gets_there(stream: Stream) -> None:
    pinned, source = made("cuMemHostAlloc", c_size_t(4), 0), stream.upload(np.array([7], np.int32))
    call("standInDelay", stream.handle, c_uint64(500))
    call("cuMemcpyDtoHAsync_v2", pinned, source, c_size_t(4), stream.handle)
    word = ctypes.c_int32.from_address(pinned.value)
    assert word.value == -1
    stream.synchronize()
    assert word.value == 7
