import pytest

from tests import small_ops


@pytest.mark.parametrize("autocast", [False, True])
def test_small_ops_are_checked_with_few_waits(path, autocast):
    small_ops.assert_training_is_screened(path, "cuda", autocast=autocast)


def test_one_wrong_call_among_many(path):
    small_ops.assert_one_wrong_call_is_found(path, "cuda")
