"""Whether rounding a block's floats to int8 pays, as its searches show. No GPU is involved.

int8 halves the scan, but its wider intervals leave more rows to verify. How many depends on the
rows, the queries and k. The choice changes the time of a search, never its answer.
"""

from __future__ import annotations

#: Below so many rows a scan is short anyway. Up to so many columns, fp16 is as small and as quick.
LEAST_ROWS, NARROW = 2**17, 64
#: Verifying one row costs what int8 saves on so many.
_ROWS_FOR_ONE = 2048
#: The clock counts queries. A search of fewer than this takes as long, since it waits for memory.
_LEAST_QUERIES = 256
#: Packing a copy costs what int8 saves on so many queries. So much may be lost before fp16 is used.
_PRICE = 4096
#: For so many queries int8 is not tried again, and a copy that is not used is kept.
PATIENCE = 2**19


class Choice:
    """It keeps an account for each doubling of k. Threads that race may lose an entry."""

    def __init__(self, n_rows: int) -> None:
        self._even = n_rows / _ROWS_FOR_ONE
        self._losses: dict[int, float] = {}
        self._shunned_until: dict[int, int] = {}
        self.clock = 0

    def favours_int8(self, k: int, n_queries: int) -> bool:
        """For a search that is about to run."""
        self.clock += max(n_queries, _LEAST_QUERIES)
        return self._shunned_until.get(k.bit_length(), 0) < self.clock

    def record(self, k: int, n_queries: int, surplus: int) -> None:
        """The int8 screen left `surplus` rows to verify that were not wanted."""
        account, weight = k.bit_length(), max(n_queries, _LEAST_QUERIES)
        loss = max(
            0, self._losses.get(account, 0) + weight * (surplus / n_queries / self._even - 1)
        )
        if loss > _PRICE:
            self._shunned_until[account] = self.clock + PATIENCE
        self._losses[account] = min(loss, _PRICE)

    @property
    def shuns_int8(self) -> bool:
        """For every k that has been asked for."""
        untils = [self._shunned_until.get(account, 0) for account in list(self._losses)]
        return min(untils, default=0) >= self.clock > 0
