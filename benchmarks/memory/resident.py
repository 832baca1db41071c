"""The memory that ONNX Runtime takes under its stock settings, in a process of its own. Needs Linux and glibc."""

import ctypes
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tests.models.running import Pair, Session, session_options
from tests.models.samples import Arrays


class Peaks(NamedTuple):
    """How far the resident set rises. As in the estimate, seeds count, and gradients and new state do not."""

    first: int
    repeated: int
    total: int
    """The first run's, with all that it is given and returns."""


def real_peaks(reply: dict[str, Any], inputs: Arrays, seeds: Arrays) -> Peaks:
    """Of the reply's step, or else its pair. A step takes the seed as its target."""
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as process:
        first, _, third = process.submit(_activations, reply, inputs, seeds).result()
        return Peaks(first, third, process.submit(_total, reply, inputs, seeds).result())


class _Job(NamedTuple):
    run: Callable[[], Arrays]
    given: Arrays
    last: Session
    results: Arrays
    """For each output of the `last` session that is a gradient or new state, an array like it."""


def _activations(reply: dict[str, Any], inputs: Arrays, seeds: Arrays) -> list[int]:
    """Results go to arrays that are there already. Deducting them would also deduct the freed room that they reuse."""
    job = _job(reply, inputs, seeds)
    job.last.into = {name: np.ones_like(like) for name, like in job.results.items()}
    return _rises(job.run, 3, 0 if "stepGraph" in reply else _size(seeds))


def _total(reply: dict[str, Any], inputs: Arrays, seeds: Arrays) -> int:
    job = _job(reply, inputs, seeds)
    return _rises(job.run, 1, _size(job.given))[0]


def _rises(run: Callable[[], Arrays], count: int, beside: int) -> list[int]:
    ctypes.CDLL(None).malloc_trim(0)  # What loading left free but resident would be reused unseen.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before, rises = _status("VmRSS"), []
    for _ in range(count):
        run()
        rises.append(_status("VmHWM") - before + beside)
    return rises


def _job(reply: dict[str, Any], inputs: Arrays, seeds: Arrays) -> _Job:
    if "stepGraph" not in reply:
        pair = Pair(reply)
        given = inputs | pair.weights
        of = {name: given[entry["fwdId"]] for name, entry in zip(pair.backward.outputs, pair.info["expectedOutputs"])}
        return _Job(lambda: pair(inputs, seeds), given | seeds, pair.backward, of)
    init, step = (Session(reply[part], session_options()) for part in ("initGraph", "stepGraph"))
    feeds = inputs | init({}) | dict(zip(reply["targetInputs"], seeds.values()))
    return _Job(lambda: step(feeds), feeds, step, {entry["output"]: feeds[entry["input"]] for entry in reply["state"]})


def _size(arrays: Arrays) -> int:
    return sum(value.nbytes for value in arrays.values())


def _status(field: str) -> int:
    [kilobytes] = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024
