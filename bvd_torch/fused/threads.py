"""Members shared out among as many threads as torch has."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable

import torch


def for_each_member(members: Iterable[int], work: Callable[[int, int], None]) -> None:
    """Call ``work(member, thread)`` for each, where ``thread`` counts from 0.

    The caller is one of the threads, so Ctrl-C waits for one member's work. The others end with the call, so a fork
    never inherits a pool without its threads.
    """
    waiting = deque(members)
    errors: list[BaseException] = []

    def serve(thread: int) -> None:
        try:
            while not errors:
                try:
                    member = waiting.popleft()
                except IndexError:
                    return
                work(member, thread)
        except BaseException as error:
            errors.append(error)

    count = min(torch.get_num_threads(), len(waiting))
    others = [threading.Thread(target=serve, args=(thread,)) for thread in range(1, count)]
    for other in others:
        other.start()
    serve(0)
    for other in others:
        other.join()
    if errors:
        raise errors[0]
