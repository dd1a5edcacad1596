"""An unchanged loss costs what it costs when it is rewritten by hand."""

import pytest

from benchmarks.accelerators import auto
from benchmarks.accelerators.decoder import SMALL


@pytest.mark.parametrize("row", auto.ROWS)
def test_it_costs_no_more_than_by_hand(target, row):
    ours, by_hand = (auto.cost(target, SMALL, row, name) for name in auto.CONTESTANTS)
    assert ours.work < 1.03 * by_hand.work
    assert ours.temporaries < 1.1 * by_hand.temporaries
