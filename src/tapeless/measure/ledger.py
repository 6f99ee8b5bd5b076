"""The distinct storage that is held for backward, through one call of a step."""

import itertools
from collections import Counter
from typing import NamedTuple

import torch

from tapeless.measure.events import Address, Storage


class _Entry(NamedTuple):
    device: torch.device
    size: int
    module: str | None


class Ledger:
    def __init__(self) -> None:
        self.saves = 0
        self._holders: Counter[Address] = Counter()
        self._held: dict[Address, _Entry] = {}
        self._entries: list[_Entry] = []

    def hold(self, storages: list[Storage], module: str | None) -> "Receipt":
        """A storage counts for the first module to hold it, until every receipt is gone."""
        for address, size in storages:
            if not self._holders[address]:
                self._held[address] = _Entry(address[0], size, module)
                self._entries.append(self._held[address])
            self._holders[address] += 1
        return Receipt(self, storages)

    def release(self, storages: list[Storage]) -> None:
        for address, _ in storages:
            self._holders[address] -= 1
            if not self._holders[address]:
                entry = self._held.pop(address)
                self._entries.append(entry._replace(size=-entry.size))

    def at_fullest(self, device: torch.device) -> Counter[str | None]:
        """The bytes of each module, when the most was held."""
        entries = [each for each in self._entries if each.device == device]
        totals = list(itertools.accumulate((each.size for each in entries), initial=0))
        held: Counter[str | None] = Counter()
        for entry in entries[: totals.index(max(totals))]:
            held[entry.module] += entry.size
        return held


class Receipt:
    __slots__ = ("_ledger", "_storages")

    def __init__(self, ledger: Ledger, storages: list[Storage]) -> None:
        self._ledger, self._storages = ledger, storages

    def __del__(self) -> None:
        self._ledger.release(self._storages)
