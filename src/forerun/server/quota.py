"""Shares something scarce among API keys: places in the queue, or bytes."""

from collections import Counter
from collections.abc import Callable
from typing import Self

from forerun.api.errors import ApiError, queue_is_full


class Quota:
    """With several keys, one may hold half of what the others leave, so it can never take the last of it.

    For use on the event loop only.
    """

    def __init__(self, capacity: int, several_keys: bool, refusal: Callable[[], ApiError] = queue_is_full) -> None:
        self.capacity = capacity
        self.refusal = refusal
        self.held = Counter[str]()  # by tenant
        self._several_keys = several_keys

    @property
    def largest_share(self) -> int:
        return self._share_of(self.capacity)

    def share(self, tenant: str) -> int:
        """The most that the tenant may hold, while the others hold what they do."""
        others = self.held.total() - self.held[tenant]
        return self._share_of(self.capacity - others)

    def _share_of(self, left: int) -> int:
        return (left + 1) // 2 if self._several_keys else left


class Claim:
    """One call's part of a quota, which it gives back at the end of a `with` block."""

    def __init__(self, quota: Quota, tenant: str) -> None:
        self.tenant = tenant
        self.amount = 0
        self._quota = quota

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.record(0)

    def request(self, amount: int) -> None:
        """Sets the amount, or raises the quota's refusal."""
        growth = amount - self.amount
        if growth > 0 and self._quota.held[self.tenant] + growth > self._quota.share(self.tenant):
            raise self._quota.refusal()
        self.record(amount)

    def record(self, amount: int) -> None:
        """Sets the amount, whether or not there is room."""
        self._quota.held[self.tenant] += amount - self.amount
        self.amount = amount
