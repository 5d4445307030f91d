"""Which cases of a test `make test` runs."""

import pytest


def exhaustive_but(cases, *chosen):
    """For `parametrize`: the `chosen` cases as they are, and the others marked `exhaustive`."""
    cases = list(cases)
    assert all(case in cases for case in chosen)
    return [
        case
        if case in chosen
        else pytest.param(*case if type(case) is tuple else [case], marks=pytest.mark.exhaustive)
        for case in cases
    ]
