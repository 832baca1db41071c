from fastapi import APIRouter
from fastapi.responses import HTMLResponse

from service.page import page

router = APIRouter(tags=["operations"])


@router.get("/", summary="A page to try the service on", response_class=HTMLResponse)
async def index() -> HTMLResponse:
    text, policy = page()
    return HTMLResponse(text, headers={"Content-Security-Policy": policy})
