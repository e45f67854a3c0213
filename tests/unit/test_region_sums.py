"""Inductor adds up in another order than eager kernels do."""

import pytest

from tests.compiling import needs_the_compiler
from tests.long_sums import LONG_SUMS, verdict_on

pytestmark = needs_the_compiler


@pytest.mark.parametrize("name", LONG_SUMS)
def test_the_drift_of_a_running_total_is_no_finding(path, name):
    assert verdict_on(name, path, "cpu") == "clean"


@pytest.mark.parametrize("name", ["a bias's gradient", "a mean of alike terms"])
def test_a_sum_that_is_a_thousandth_off_is_found(path, name):
    assert verdict_on(name, path, "cpu", factor=1.001) == "found"
