from fastapi import APIRouter, Request

from engine.errors import Unavailable

router = APIRouter(tags=["operations"])


@router.get("/readyz", summary="Whether the pool has warmed up")
async def readyz(request: Request) -> dict[str, str]:
    if not request.app.state.pool.ready:
        raise Unavailable("starting", "The pool is warming up.")
    return {"status": "ready"}
