"""Who is blamed when ranks stand still."""

import pytest

from launcher.runs.stalls import Stall, blame

WAITS = Stall("1", 60, "nccl:all_reduce number 7", ["loop.py:1 in step"])
BUSY = Stall("1", 60, None, ["mine.py:3 in read"])
ELSEWHERE = Stall("1", 60, "nccl:all_gather number 7", ["save.py:9 in save"])


@pytest.mark.parametrize(
    ("stalls", "ranks", "words"),
    [
        ([WAITS, WAITS, BUSY, WAITS], [2], "wait for it in nccl:all_reduce number 7"),
        ([WAITS, None, WAITS], [1], "frozen or gone"),
        ([ELSEWHERE, WAITS, WAITS], [0], "not where the others are"),
        ([WAITS, WAITS], [], "suspect the network"),
        ([BUSY], [0], "no collective"),
    ],
)
def test_the_one_that_is_waited_for(stalls, ranks, words):
    found = blame({rank: stall for rank, stall in enumerate(stalls) if stall}, len(stalls))
    assert found.ranks == ranks and words in found.reason
