import pytest
from support.comparison import Comparison, ReferenceLaunchers


@pytest.fixture(scope="session")
def reference_launchers(tmp_path_factory):
    server = ReferenceLaunchers(tmp_path_factory.mktemp("packages"))
    yield server
    server.close()


@pytest.fixture
def comparison(box, reference_launchers):
    return Comparison(box, reference_launchers)
