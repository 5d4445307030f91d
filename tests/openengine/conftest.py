import pytest

from sidecar.worker.config.settings import TRANSPORTS


@pytest.fixture(params=TRANSPORTS)
def transport(request):
    return request.param
