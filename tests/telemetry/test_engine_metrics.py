from sidecar.telemetry.engine_metrics import engine_lines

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
