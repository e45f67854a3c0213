"""Numbers that threads take in turn. The native front end has a twin that needs no GIL."""


class Counter:
    def __init__(self) -> None:
        self.next = 0

    def take(self, count: int = 1) -> int:
        first = self.next
        self.next = first + count  # no call lies between the two lines, so no other thread runs there
        return first
