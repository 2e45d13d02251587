"""The rules by which a shard runs each caller's messages once each, and in the order sent.

Ray promises neither: after a failure it delivers messages again, in any order. So a caller numbers
its messages, and each carries `oldest`, the number of the oldest one that is still unanswered. From
that and the last message that it ran, the shard knows which number it expects:

    lower       a repeat, which is answered without changing anything
    expected    it runs
    higher      it has overtaken another; the shard answers None, and the caller sends it again
"""

import collections
from typing import Any, NamedTuple

# Methods of a shard that change no rows or settings. They are safe to run again, or to abandon.
READS = frozenset({"lookup", "read", "twin", "fetch", "save_state", "write", "export"})

# The caller's name, the message's number, and the number of the oldest unanswered message.
Header = tuple[str, int, int]


class Reply(NamedTuple):
    result: Any
    restarts: int  # Of the shard.
    pushes: int  # How many of this caller's pushes the shard's rows contain.
    was_overtaken: bool  # Whether another caller has pushed since this one's last push.
    reloaded: str | None  # The checkpoint that the shard last restarted from.


class Caller(NamedTuple):
    """What a shard remembers of a caller that has changed something."""

    next_number: int = 0
    pushes: int = 0
    erased: int = 0  # The result of its last message, if that was erase or evict.


class Callers(collections.OrderedDict[str, Caller]):
    """A shard's most recent callers. Each copy of a server is a new caller, so the list is bounded.

    Forgetting one is safe, unless Ray repeats its message after `LIMIT` others have written.
    """

    LIMIT = 4096

    def remember(self, name: str, caller: Caller) -> None:
        self[name] = caller
        self.move_to_end(name)
        if len(self) > self.LIMIT:
            self.popitem(last=False)
