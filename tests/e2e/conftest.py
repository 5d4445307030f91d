from unittest import mock

import pytest

from tests.support.stack import Stack


@pytest.fixture
def stack(tmp_path):
    with Stack(tmp_path) as stack:
        yield stack


@pytest.fixture(scope="module")
def shared_stack(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("stack")) as stack:
        yield stack


@pytest.fixture(scope="module")
def no_answer_checks():
    """For tests that count an engine's blocks or tokens."""
    with mock.patch.dict(Stack.defaults, DYN_SIDECAR_ANSWER_CHECK_SECS="0"):
        yield
