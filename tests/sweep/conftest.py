"""Fails a whole sweep in which too many classes were skipped, since skips alone would pass."""

from collections import Counter

import pytest
from tiny_configs import CLASSES

LEAST_SHARE_PASSED = 0.85
outcomes = Counter()


def pytest_runtest_logreport(report):
    if report.when == "call" and "test_loads_generates_saves_and_reloads" in report.nodeid:
        outcomes[report.outcome] += 1


def pytest_sessionfinish(session):
    is_whole = outcomes.total() == len(CLASSES)
    if is_whole and outcomes["passed"] < LEAST_SHARE_PASSED * len(CLASSES):
        print(f"\nOnly {outcomes['passed']} of {len(CLASSES)} classes passed. The floor is {LEAST_SHARE_PASSED:.0%}.")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
