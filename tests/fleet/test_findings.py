"""Who counts as slow, and the width of the output."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sidecar.tools.fleet.findings import find_problems
from sidecar.tools.fleet.output import as_text
from sidecar.tools.fleet.survey import Member, Survey
from sidecar.worker.membership.report import Report

USUAL = Report(
    "serving",
    "",
    model="toy",
    endpoint="dynamo.backend.generate",
    role="agg",
    recent_requests=600,
    requests_per_second=10,
    error_share=0,
    first_token_secs=0.2,
    inter_token_secs=0.02,
    mean_computed_tokens=1000,
    mean_output_tokens=200,
)


def survey_of(*reports):
    return Survey("here", [Member(2**63 + at, report) for at, report in enumerate(reports)])


@pytest.mark.parametrize(
    ("own", "kinds"),
    [
        ({"inter_token_secs": 0.12}, ["slow"]),
        ({"first_token_secs": 1.2}, ["slow"]),
        # A router that goes by load gives a slow worker less.
        ({"inter_token_secs": 0.12, "requests_per_second": 2}, ["slow"]),
        ({"inter_token_secs": 0.04}, []),
        ({"inter_token_secs": 0.12, "requests_per_second": 30}, []),
        ({"first_token_secs": 1.2, "mean_computed_tokens": 8000}, []),
        ({"inter_token_secs": 0.12, "mean_output_tokens": 2000}, []),
        ({"inter_token_secs": 0.12, "recent_requests": 2}, []),
        ({"inter_token_secs": 0.12, "model": "larger"}, []),
        ({"error_share": 0.5}, ["failing"]),
        ({"error_share": 0.02}, []),
        ({"state": "cordoned", "inter_token_secs": 0.12}, []),
    ],
)
def test_a_worker_is_compared_only_with_peers_at_a_like_load(own, kinds):
    findings = list(find_problems(survey_of(replace(USUAL, **own), USUAL, USUAL)))
    assert [(f.check, f.subjects) for f in findings] == [(kind, [f"{2**63:x}"]) for kind in kinds]


texts = st.text("ab /-\n", max_size=300)
figures = st.none() | st.floats(0, 10**5)
reports = st.builds(
    Report,
    state=st.sampled_from(["serving", "withdrawn", "ejected", "cordoned"]),
    role=st.sampled_from(["agg", "prefill", "decode"]),
    warnings=st.lists(texts, max_size=2),
    open_requests=st.integers(0, 10**5),
    **dict.fromkeys(["reason", "model", "host", "sidecar_version", "engine_version"], texts),
    **dict.fromkeys(["requests_per_second", "first_token_secs", "inter_token_secs"], figures),
)


@given(st.lists(reports, max_size=3), texts)
def test_every_line_fits_80_columns(found, looked_in):
    survey = replace(survey_of(*found), looked_in=looked_in)
    text = as_text(survey, list(find_problems(survey)), "kubernetes")
    assert max(map(len, text.splitlines())) <= 80
