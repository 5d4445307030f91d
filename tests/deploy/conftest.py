from contextlib import ExitStack, closing

import pytest

from tests.support.cluster import ControlPlane, Namespace
from tests.support.pods import AI_DYNAMO
from tests.support.stack import Stack


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("cluster")) as stack:
        plane = ControlPlane(stack)
        with closing(plane.api):
            yield plane


@pytest.fixture
def open_namespace(control_plane, tmp_path):
    """Gives a namespace whose pods run."""

    def opened(model=None, name=None, **variables):
        stack = cleanup.enter_context(Stack(tmp_path, model))
        return cleanup.enter_context(closing(Namespace(control_plane, stack, name, **variables)))

    if not AI_DYNAMO.is_dir():
        pytest.skip("ai-dynamo is not installed; `make test` does that")
    with ExitStack() as cleanup:
        yield opened
