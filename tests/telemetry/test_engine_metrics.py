from prometheus_client.parser import text_string_to_metric_families

from sidecar.worker.telemetry import add_labels, engine_lines

GOOD = """\
# HELP trtllm_a_total Things
# TYPE trtllm_a_total counter
trtllm_a_total{model_name="a \\"b\\"",le="+Inf"} 1.5e+06
trtllm_b NaN 1700000000000
"""
BAD = """\
process_open_fds 3
sidecar_requests_total 9
trtllm_c{model_name="open} 1
trtllm_d one
# TYPE trtllm_e sketch
trtllm_cut_short 12"""


def test_only_whole_well_formed_lines_of_the_engine_pass():
    assert engine_lines((GOOD + BAD).encode()) == GOOD


def test_a_metric_that_we_make_ourselves_is_left_out():
    assert engine_lines(GOOD.encode(), "trtllm_a_total") == "trtllm_b NaN 1700000000000\n"
    assert engine_lines(GOOD.encode(), "trtllm_a") == GOOD


def test_each_sample_gets_our_labels_unless_it_has_its_own():
    ours = {"model": 'a\\1 "b"\n{c}', "role": "agg"}
    page = add_labels(GOOD + 'trtllm_c{} 1\ntrtllm_d{role="its own"} 2\n', ours)
    samples = [s for family in text_string_to_metric_families(page) for s in family.samples]
    assert [sample.labels for sample in samples] == [
        {**ours, "model_name": 'a "b"', "le": "+Inf"},
        ours,
        ours,
        {**ours, "role": "its own"},
    ]
    assert engine_lines(page.encode()) == page
