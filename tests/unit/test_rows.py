import pytest
import torch

from dispatchdbg.torch_compat import HANDS_OUT_KERNELS
from tests import rows, support


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="each release of torch runs other ops")
def test_programs_record_the_same_rows():
    done = support.python("-m", "tests.rows", "--brief", cwd=support.ROOT)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == rows.EXPECTED.read_text().splitlines()


@pytest.mark.skipif(not HANDS_OUT_KERNELS, reason="this torch has only the mode")
def test_both_front_ends_record_the_same_rows():
    rows.assert_same_through_both("cpu")
