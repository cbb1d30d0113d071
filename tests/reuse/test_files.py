import time

import pytest

from chordal.reuse.files import clock_skew


def test_a_slow_answer_from_the_ledger_is_not_taken_for_a_difference_of_clocks():
    def slow():
        now = time.time()
        time.sleep(0.05)
        return now

    assert clock_skew(slow) == 0


@pytest.mark.parametrize("ahead", [-3600, 3600])
def test_a_real_difference_of_clocks_is_found(ahead):
    assert clock_skew(lambda: time.time() - ahead) == pytest.approx(ahead, abs=1)
