"""The memory that ONNX Runtime really takes for a step, measured in a process of its own. Needs Linux and glibc."""

import ctypes
import re
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import onnxruntime as ort

from tests.models.running import Pair, session_options
from tests.models.samples import Arrays

ALLOCATORS = ("no arena", "one arena", "stock")
_M_MMAP_THRESHOLD = -3


def real_peak(reply: dict[str, Any], inputs: Arrays, seeds: Arrays, allocator: str) -> int:
    """How far a step raises the resident set. As in the estimate, seeds count and returned gradients do not."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_measure, reply, inputs, seeds, allocator).result()


def _measure(reply: dict[str, Any], inputs: Arrays, seeds: Arrays, allocator: str) -> int:
    libc = ctypes.CDLL(None)
    if allocator == "no arena":
        libc.mallopt(_M_MMAP_THRESHOLD, 2**16)  # A freed tensor then goes back to the system.
    elif allocator == "one arena":
        memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
        ort.create_and_register_allocator(memory, ort.OrtArenaCfg({}))

    def options() -> ort.SessionOptions:
        settings = session_options()
        settings.enable_cpu_mem_arena = allocator != "no arena"
        settings.add_session_config_entry("session.use_env_allocators", str(int(allocator == "one arena")))
        return settings

    pair = Pair(reply, options)
    libc.malloc_trim(0)  # What loading left free but resident would be reused unseen.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = _status("VmRSS")
    gradients = pair(inputs, seeds)
    grown = _status("VmHWM") - before
    return grown - sum(value.nbytes for value in gradients.values()) + sum(value.nbytes for value in seeds.values())


def _status(field: str) -> int:
    [kilobytes] = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024
