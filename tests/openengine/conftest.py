import pytest

from sidecar.openengine.pool import TRANSPORTS


@pytest.fixture(params=TRANSPORTS)
def transport(request):
    return request.param
