import pytest

from sidecar.config.settings import TRANSPORTS


@pytest.fixture(params=TRANSPORTS)
def transport(request):
    return request.param
