import pytest

from dispatchdbg.replay.ipc.client import OutOfTime
from dispatchdbg.replay.isolate.messages import Axis
from dispatchdbg.replay.repro.shrink import Shrinker


def axes_of(**shapes):
    return [Axis(name, size, dim, len(shape)) for name, shape in shapes.items() for dim, size in enumerate(shape)]


def sizes(windows):
    return [stop - start for start, stop in windows]


def shrink(axes, fails, **options):
    shrinker = Shrinker(axes, fails, **options)
    shrinker.run()
    return shrinker


@pytest.mark.parametrize("fatal", [False, True])
@pytest.mark.parametrize("limit", [1, 2, 3, 1000, 65_536, 65_537, 69_999, 70_000])
def test_a_size_limit_is_found_exactly_and_few_processes_die(limit, fatal):
    deaths = []

    def fails(windows):
        deaths.extend([windows] * (sizes(windows)[0] >= limit))
        return sizes(windows)[0] >= limit

    shrinker = shrink(axes_of(x=[70_000]), fails, fatal=fatal)
    assert (sizes(shrinker.windows), shrinker.finished) == ([limit], True)
    assert not fatal or len(deaths) <= 6


def test_one_bad_element_is_isolated():
    def fails(windows):
        return all(start <= at < stop for at, (start, stop) in zip((37, 811), windows, strict=True))

    assert shrink(axes_of(x=[100, 1000]), fails).windows == [(37, 38), (811, 812)]


def test_dimensions_of_equal_size_move_together_only_where_they_must():
    def fails(windows):
        _, inner, other, _ = sizes(windows)
        return inner == other >= 17

    assert sizes(shrink(axes_of(a=[64, 64], b=[64, 64]), fails).windows) == [1, 17, 17, 1]


def test_a_strided_gradient_moves_with_its_input():
    def fails(windows):
        gradient, values = sizes(windows)
        return gradient == values // 2 >= 3

    assert sizes(shrink(axes_of(gradient=[50], x=[100]), fails).windows) == [3, 6]


def test_a_spent_budget_keeps_the_best_so_far():
    attempts = iter(range(12))

    def fails(windows):
        if next(attempts, None) is None:
            raise OutOfTime
        return sizes(windows)[0] >= 700

    shrinker = shrink(axes_of(x=[70_000]), fails)
    assert not shrinker.finished and 700 < sizes(shrinker.windows)[0] <= 1024
