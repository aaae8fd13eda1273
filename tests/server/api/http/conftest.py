import pytest

from tests.server.api.http.web import KEYED, KEYLESS, connect
from tests.support.server import Server


@pytest.fixture(scope="session")
def keyless(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("keyless"), None, config=KEYLESS) as server:
        yield server
        assert "ERROR" not in server.log()


@pytest.fixture(scope="session")
def keyed(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("keyed"), config=KEYED) as server:
        yield server
        assert "ERROR" not in server.log()


@pytest.fixture
def web(keyless):
    with connect(keyless) as web:
        yield web
        for job in web.get("/v1/jobs?page_size=1000").json()["jobs"]:
            web.delete(f"/v1/jobs/{job['id']}")
