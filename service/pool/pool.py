"""The pool: admits a bounded number of requests, hands out processes and replaces those it loses."""

import asyncio
import sys
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import IO

from engine.errors import Unavailable
from service.logs import log
from service.pool.messages import Outcome, Task
from service.pool.process import ClientLeft, Process, client_left
from service.settings import Settings

# -P: a folder named `engine` in the working directory is not ours.
_CHILD = (sys.executable, "-P", "-m", "service.pool.child")
# An allocator seldom gives memory back, so a process that a large model has swollen is replaced.
_MOST_IDLE_BYTES = 512 << 20


class Pool:
    def __init__(
        self, settings: Settings, command: Sequence[str] = _CHILD, most_idle_bytes: int = _MOST_IDLE_BYTES
    ) -> None:
        """`command` starts a process that speaks as `service.pool.child` does."""
        self._command = command
        self._most_idle_bytes = min(most_idle_bytes, settings.max_memory_bytes)
        self._settings = settings
        self._processes: set[Process] = set()
        # Last in, first out: the process that just worked has the warmest caches.
        self._idle: asyncio.LifoQueue[Process] = asyncio.LifoQueue()
        self._starting: set[asyncio.Task[None]] = set()
        self.ready = False
        self.admitted = 0
        self.replaced = 0

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        for _ in range(self._settings.processes):
            self._replace(None)
        try:
            yield
        finally:
            for starting in self._starting:
                starting.cancel()
            await asyncio.gather(*self._starting, return_exceptions=True)
            await asyncio.gather(*(process.kill() for process in self._processes))

    @contextmanager
    def place(self) -> Iterator[None]:
        """A place in the queue. It is taken before the upload, which bounds the disk in use too."""
        if self.admitted >= self._settings.processes + self._settings.max_queue:
            raise Unavailable("busy", "The queue is full. Try again shortly.")
        self.admitted += 1
        try:
            yield
        finally:
            self.admitted -= 1

    async def perform(self, task: Task | None, request: IO[bytes], reply: IO[bytes], left: ClientLeft) -> Outcome:
        waits = self._idle.empty()
        process = await self._next_idle()
        reusable = True
        try:
            if waits and await left():
                raise client_left()
            reusable = False
            outcome = await process.perform(task, request, reply, left)
            reusable = process.memory_bytes() < self._most_idle_bytes
            return outcome
        finally:
            if reusable:
                self._idle.put_nowait(process)
            else:
                self._replace(process)

    async def _next_idle(self) -> Process:
        try:
            async with asyncio.timeout(self._settings.max_seconds if self.ready else None):
                while not (process := await self._idle.get()).alive():
                    self._replace(process)
        except TimeoutError:
            raise Unavailable("busy", "No process came free in time. Try again shortly.") from None
        return process

    def _replace(self, old: Process | None) -> None:
        self.replaced += old is not None
        starting = asyncio.create_task(self._start(old))
        self._starting.add(starting)
        starting.add_done_callback(self._starting.discard)

    async def _start(self, old: Process | None) -> None:
        while True:
            if old is not None:
                await old.kill()
                self._processes.discard(old)
            try:
                old = Process(self._command, self._settings)
                self._processes.add(old)
                await old.warm()
            except (EOFError, OSError):
                log.exception("a pool process did not start")
                await asyncio.sleep(1)
            else:
                self.ready = True
                self._idle.put_nowait(old)
                return
