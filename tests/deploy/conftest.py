import itertools
from contextlib import ExitStack, closing

import pytest

from tests.support.cluster import ControlPlane, Namespace
from tests.support.pods import AI_DYNAMO
from tests.support.stack import VERIFIED, Stack


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("cluster")) as stack:
        plane = ControlPlane(stack)
        with closing(plane.api):
            yield plane


@pytest.fixture
def open_namespace(control_plane, tmp_path, tmp_path_factory):
    """Gives a namespace whose pods run."""

    def opened(model=None, name=None, **variables):
        stack = cleanup.enter_context(Stack(next(folders), model, **VERIFIED))
        return cleanup.enter_context(closing(Namespace(control_plane, stack, name, **variables)))

    folders = itertools.chain([tmp_path], map(tmp_path_factory.mktemp, itertools.repeat("other")))
    if not AI_DYNAMO.is_dir():
        pytest.skip("ai-dynamo is not installed; `make test` does that")
    with ExitStack() as cleanup:
        yield opened
