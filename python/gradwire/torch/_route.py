"""How one parameter's gradient reaches the other ranks."""

import weakref
from dataclasses import dataclass

from torch import Tensor


@dataclass(eq=False)
class Route:
    """Every rank has the same, but for `rows`."""

    parameter: Tensor
    layer: str
    # The most rows of a step, over all ranks, for which factors are the cheaper.
    limit: int = 0
    # Why the limit is 0, if it is.
    obstacle: str = ""
    # Whether it waits for the end of backward, to go as factors or as sparse rows if it can.
    is_late: bool = False
    # Whether it should get a gradient. One that comes unexpected is sent by itself.
    is_expected: bool = False
    is_sparse: bool = False
    # The rows that this rank's forward passes have given it since the last exchange.
    rows: int = 0
    # How the last exchange that had it went: its rows over all ranks, and whether they were sent.
    last_rows: int | None = None
    was_factored: bool = False
    # Whether some rank's gradient was dense, though the rows were few.
    was_used_outside: bool = False
    dense_streak: int = 0

    @property
    def has_bucket(self) -> bool:
        return self.is_expected and not self.is_late


# By the parameter's id. A wrapper keeps its routes, and each keeps its parameter.
ROUTES: weakref.WeakValueDictionary[int, Route] = weakref.WeakValueDictionary()

# By the parameter's id, the optimizer that reads its factors.
FUSED: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
