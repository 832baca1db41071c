import httpx
import pytest

from tests.servers import serving


@pytest.fixture(scope="session")
def server():
    """One real `gradstitch serve` for the whole run."""
    with serving() as running:
        yield running


@pytest.fixture(scope="session")
def client(server):
    with httpx.Client(base_url=server.url, timeout=120) as http:
        yield http
