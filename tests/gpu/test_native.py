import pytest

from dispatchdbg.ops import flags
from tests import natively, rows, tensors


def test_both_front_ends_record_the_same_rows():
    rows.assert_same_through_both("cuda")


def test_new_sizes_and_numbers_call_no_python(path, monkeypatch):
    natively.assert_new_sizes_and_numbers_call_no_python(path, monkeypatch, "cuda")


@pytest.mark.parametrize("dtype", tensors.DTYPES, ids=str)
def test_its_digests_are_those_of_the_reference(path, dtype):
    natively.assert_digests_are_those_of_the_reference(path, dtype, "cuda", 1e-6)


@pytest.mark.parametrize("name", [name for name in flags.flags_for("cuda", None) if "sdp" not in name])
def test_it_notices_each_change_of_setting(path, name):
    natively.assert_a_change_of_setting_is_noticed(path, name, "cuda")
