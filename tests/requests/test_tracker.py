import time

from sidecar.dynamo_io.logs import RepeatLimit
from sidecar.worker.requests.tracker import MAX_LISTED, MAX_SLOWEST, RECENT_SECS, Tracker


def test_both_lists_are_bounded_and_the_slowest_are_kept_for_a_while():
    tracker = Tracker()
    requests = [tracker.add(f"{number}\n" + "x" * 9000, {}) for number in range(2000)]
    for number, tracked in enumerate(requests[:1000]):
        tracked.longest_wait_secs = 100 + number * 7 % 1000
        tracker.remove(tracked, "completed")
    shown = tracker.describe()
    assert (shown["open_requests"], len(shown["open"])) == (1000, MAX_LISTED)
    assert shown["open"][0]["request_id"] == "1000\\n" + "x" * 250 + "..."
    waits = [past["longest_wait_secs"] for past in shown["slowest"]]
    assert waits == list(range(1099, 1099 - MAX_SLOWEST, -1))
    tracker.sample(time.monotonic() + RECENT_SECS, 0)
    assert tracker.describe()["slowest"] == []


def test_each_silence_is_logged_once_and_none_when_that_is_off(caplog):
    tracker = Tracker()
    progress = tracker.add("id", {}).progress
    start = progress.started_at

    def lines_after(seconds, limit=5):
        tracker.sample(start + seconds, limit)
        return len(caplog.records)

    assert [lines_after(4), lines_after(6, limit=0), lines_after(6), lines_after(9)] == [0, 0, 1, 1]
    progress.last_token_at = start + 10
    assert [lines_after(14), lines_after(16)] == [1, 2]


def test_streams_that_stall_together_all_get_their_line_in_turn(caplog):
    tracker = Tracker()
    names = [tracker.add(str(number), {}).request_id for number in range(12)]
    for check in range(1, 7):
        tracker.sample(time.monotonic() + 6, 5)
        assert len(caplog.records) == 2 * check
    limit = RepeatLimit()
    assert [r.fields["request_id"] for r in caplog.records if limit.admit(r) == ""] == names
