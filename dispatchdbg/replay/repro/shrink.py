"""The search for smaller inputs. It knows only axes and their sizes.

Invariant: `windows` has been seen to give the same failure as the recorded call, and only ever gets smaller.
If the search ends within its budget, no group of axes that it knows can lose its first or its last element.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from dispatchdbg.replay.ipc.client import OutOfTime
from dispatchdbg.replay.isolate.messages import Axis, Window

# Axes that move together, by number. When the group loses one element, an axis loses this many.
Group = dict[int, int]
_MOST_COMBINED = 8  # axes of one size, for their subsets to be tried
_STRIDES = 16  # a fatal search walks up its range in this many steps


class Shrinker:
    """Searches for the smallest windows that still fail. It owns the best ones so far.

    `fails` says whether a candidate gives the same failure, and raises OutOfTime when the budget is spent.
    """

    def __init__(self, axes: Sequence[Axis], fails: Callable[[list[Window]], bool], *, fatal: bool = False) -> None:
        self.windows: list[Window] = [(0, axis.size) for axis in axes]
        self.shrunk = False
        self.finished = False
        self._axes, self._fails, self._fatal = axes, fails, fatal
        self._passed: set[tuple[Window, ...]] = set()

    def run(self) -> None:
        try:
            # Groups are formed from the present sizes, so they are formed anew after every gain.
            while any(self._shorten(group) for group in self._groups()):
                pass
        except OutOfTime:
            return
        self.finished = True

    def _size(self, number: int) -> int:
        start, stop = self.windows[number]
        return stop - start

    def _shorten(self, group: Group) -> bool:
        return any([self._search(group, keep_end=False), self._search(group, keep_end=True)])

    def _search(self, group: Group, keep_end: bool) -> bool:
        """Find the fewest elements that still fail. It starts from below, where attempts are quick and safe."""
        base = self.windows
        size = min(-(-self._size(number) // rate) for number, rate in group.items())

        def fails_at(length: int) -> bool:
            windows = list(base)
            for number, rate in group.items():
                (start, stop), cut = base[number], (size - length) * rate
                windows[number] = (start + cut, stop) if keep_end else (start, stop - cut)
            return self._accept(windows)

        passes, fails = 0, 1
        while fails < size and not fails_at(fails):
            passes, fails = fails, fails * 2
        fails = min(fails, size)
        # Limits tend to lie just past a power of two, and most groups cannot shrink at all.
        guesses = [passes + 1] if self._fatal else [passes + 1, fails - 1]
        # Each fatal attempt that fails costs a process, so step up linearly instead of bisecting.
        step = max((fails - passes) // _STRIDES, 1)
        while fails - passes > 1:
            length = guesses.pop(0) if guesses else passes + (step if self._fatal else (fails - passes) // 2)
            if fails_at(length := min(length, fails - 1)):
                fails, step = length, max((length - passes) // _STRIDES, 1)
            else:
                passes = length
        return fails < size

    def _accept(self, windows: list[Window]) -> bool:
        if tuple(windows) in self._passed or not self._fails(windows):
            self._passed.add(tuple(windows))
            return False
        self.windows, self.shrunk = windows, True
        return True

    def _live(self) -> list[int]:
        """Axes that can still shrink, and whose owner has not been dropped from its list."""
        lists = {axis.owner: range(*self.windows[number]) for number, axis in enumerate(self._axes) if axis.is_list}

        def is_kept(axis: Axis) -> bool:
            name, _, rest = axis.owner.partition("[")
            return not rest or name not in lists or int(rest.partition("]")[0]) in lists[name]

        return [number for number, axis in enumerate(self._axes) if self._size(number) > 1 and is_kept(axis)]

    def _groups(self) -> Iterator[Group]:
        """The likeliest first: lists, then all axes of one size, those in one position, and then any few."""
        live = self._live()
        by_size = defaultdict(list)
        for number in live:
            by_size[self._axes[number].is_list, self._size(number)].append(number)
        classes = [by_size[key] for key in sorted(by_size, reverse=True)]
        yield from (dict.fromkeys(numbers, 1) for numbers in classes)
        for numbers in (*classes, live):
            for aligned in self._aligned(numbers):
                # A strided op's input and its gradient differ in size, and shrink at different rates.
                least = min(map(self._size, aligned))
                yield dict.fromkeys(aligned, 1)
                yield {number: round(self._size(number) / least) for number in aligned}
        yield from ({number: 1} for number in live)
        for count in range(2, _MOST_COMBINED):
            for numbers in classes:
                if len(numbers) <= _MOST_COMBINED:
                    yield from (dict.fromkeys(subset, 1) for subset in itertools.combinations(numbers, count))

    def _aligned(self, numbers: list[int]) -> Iterator[list[int]]:
        """Dimensions in one position, counted from either end, with the size arguments that state them."""
        positions = defaultdict(list)
        for number in numbers:
            if (axis := self._axes[number]).dim is not None:
                positions[axis.dim].append(number)
                positions[axis.dim - axis.rank].append(number)
        stated = [number for number in numbers if self._axes[number].dim is None and not self._axes[number].is_list]
        for aligned in positions.values():
            yield aligned
            sizes = set(map(self._size, aligned))
            if matching := [number for number in stated if self._size(number) in sizes]:
                yield aligned + matching
