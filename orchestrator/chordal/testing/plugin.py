"""The pytest fixtures."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from chordal.testing.crashes import CrashReport


@pytest.fixture
def crash_kit() -> Callable[..., "CrashReport"]:
    """`chordal.testing.crash_test`, but it fails the test if an effect is repeated or lost."""
    from chordal.testing.crashes import crash_test

    def check(*args: Any, **options: Any) -> "CrashReport":
        report = crash_test(*args, **options)
        if report.problems:
            pytest.fail(str(report), pytrace=False)
        return report

    return check
