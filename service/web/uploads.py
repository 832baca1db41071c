"""Receiving a body within its limits."""

import asyncio
from typing import IO

from starlette.requests import ClientDisconnect, Request

from engine.errors import TooLarge, Unreadable
from service.pool.process import client_left
from service.settings import Settings


async def receive_body(request: Request, file: IO[bytes], settings: Settings) -> None:
    if request.headers.get("content-encoding", "identity") != "identity":
        raise Unreadable("unsupported_encoding", "The body is compressed. Send it with no Content-Encoding.")
    _check_size(int(request.headers.get("content-length", 0)), settings)
    loop, pause, size = asyncio.get_running_loop(), settings.max_upload_pause_seconds, 0
    try:
        async with asyncio.timeout(pause) as timeout:
            async for chunk in request.stream():
                size += len(chunk)
                _check_size(size, settings)
                file.write(chunk)
                timeout.reschedule(loop.time() + pause)
    except TimeoutError:
        raise Unreadable("upload_stalled", f"No more of the body came for {pause:g} seconds.") from None
    except ClientDisconnect:
        raise client_left() from None
    file.flush()


def _check_size(size: int, settings: Settings) -> None:
    if size > settings.max_body_bytes:
        raise TooLarge(
            "body_too_large",
            f"The body is over the limit of {settings.max_body_bytes} bytes (GRADSTITCH_MAX_BODY_BYTES). "
            "Weights need not be sent: use external data, or `gradstitch autodiff --url`.",
        )
