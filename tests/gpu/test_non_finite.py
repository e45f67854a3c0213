import pytest

from tests.unit import test_non_finite_outcomes as outcomes
from tests.unit.test_non_finite import FAULTS, HARMLESS, check_fault, report_of

# Whether cuSOLVER reports a NaN in its input depends on its version.
ON_CUDA = [fault for fault in FAULTS if fault.id != "solver_refuses_it"]


@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.parametrize(("program", "op", "says", "roles"), ON_CUDA)
def test_fault_is_found_and_its_twin_is_clean(path, program, op, says, roles):
    check_fault(path, program, op, says, roles, "cuda")


@pytest.mark.parametrize("program", HARMLESS)
def test_harmless_values_are_no_finding(path, program):
    assert not report_of(path, program, device="cuda").findings


@pytest.mark.parametrize(("program", "then", "op", "says", "roles"), outcomes.FAULTS)
def test_outcome_is_found_and_its_twin_is_clean(path, program, then, op, says, roles):
    check_fault(path, program, op, says, roles, "cuda", then)


@pytest.mark.parametrize("program", outcomes.HARMLESS)
def test_harmless_outcomes_are_no_finding_and_no_doubt(path, program):
    outcomes.check_harmless(path, program, "cuda")
