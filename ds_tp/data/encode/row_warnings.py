"""Remarks on rows, counted while they are encoded."""

from collections import Counter

from ds_tp.data.sources.row import Row

_MOST_NAMES = 12


class RowWarnings:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._firsts: dict[str, str] = {}
        self._unused: set[str] = set()

    def add(self, remark: str, row: Row | None = None) -> None:
        """Count a row. Given it, the notice names the first such row."""
        self._counts[remark] += 1
        if row and remark not in self._firsts:
            self._firsts[remark] = f" The first is {row.place}."

    def add_unused(self, field: str) -> None:
        if len(self._unused) < _MOST_NAMES:
            self._unused.add(field)

    def notices(self) -> list[str]:
        notices = [f"{remark}: {count:,}.{self._firsts.get(remark, '')}" for remark, count in self._counts.items()]
        if self._unused:
            notices.append(
                f"Fields that change neither tokens nor labels: {', '.join(map(repr, sorted(self._unused)))}."
            )
        return notices
