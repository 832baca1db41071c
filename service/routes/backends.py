import asyncio
from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING

from fastapi import APIRouter, Request

from engine.errors import GradstitchError
from schemas.backends import BackendsReply, BackendStatus
from service.backends import configured_backends

if TYPE_CHECKING:
    from engine.backends.interface import Backend

router = APIRouter(tags=["operations"])


@router.get("/backends", summary="Each backend's health and abilities", response_model_exclude_none=True)
async def backends(request: Request) -> BackendsReply:
    known = configured_backends(request.app.state.settings)
    return BackendsReply(backends=await asyncio.gather(*(asyncio.to_thread(_status, *x) for x in known.items())))


def _status(name: str, connect: Callable[[], "Backend"]) -> BackendStatus:
    try:
        with closing(connect()) as backend:
            return BackendStatus(name=name, healthy=True, abilities=backend.abilities())
    except GradstitchError as error:
        return BackendStatus(name=name, healthy=False, detail=error.detail)
