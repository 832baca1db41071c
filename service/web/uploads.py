"""Receiving a body within its limits, into a file."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryFile
from typing import IO

from starlette.requests import ClientDisconnect, Request

from engine.errors import TooLarge, Unreadable
from service.pool.process import client_left
from service.settings import Settings

# Past this, the disk may make a write or a close wait, so a thread does it and health checks still answer.
_QUICK_BYTES = 4 << 20


@contextmanager
def scratch_file() -> Iterator[IO[bytes]]:
    file = TemporaryFile()  # noqa: SIM115
    try:
        yield file
    finally:
        if os.fstat(file.fileno()).st_size > _QUICK_BYTES:
            asyncio.get_running_loop().run_in_executor(None, file.close)
        else:
            file.close()


async def receive_body(request: Request, file: IO[bytes], settings: Settings) -> None:
    if request.headers.get("content-encoding", "identity") != "identity":
        raise Unreadable("unsupported_encoding", "The body is compressed. Send it with no Content-Encoding.")
    _check_size(int(request.headers.get("content-length", 0)), settings)
    loop, pause = asyncio.get_running_loop(), settings.max_upload_pause_seconds
    unwritten: list[bytes] = []
    size = written = 0
    try:
        async with asyncio.timeout(pause) as timeout:
            async for chunk in request.stream():
                size += len(chunk)
                _check_size(size, settings)
                unwritten.append(chunk)
                if size - written > _QUICK_BYTES:
                    await asyncio.to_thread(file.writelines, unwritten)
                    unwritten, written = [], size
                timeout.reschedule(loop.time() + pause)
    except TimeoutError:
        raise Unreadable("upload_stalled", f"No more of the body came for {pause:g} seconds.") from None
    except ClientDisconnect:
        raise client_left() from None
    file.writelines(unwritten)
    file.flush()


def _check_size(size: int, settings: Settings) -> None:
    if size > settings.max_body_bytes:
        raise TooLarge(
            "body_too_large",
            f"The body is over the limit of {settings.max_body_bytes} bytes (GRADSTITCH_MAX_BODY_BYTES). "
            "Weights need not be sent: use external data, or `gradstitch autodiff --url`.",
        )
