"""Formatting sizes, times and counts for people to read."""

from collections.abc import Sequence


def _scaled(value: float, units: Sequence[str]) -> str:
    """Format with three significant digits, in the largest unit that fits. Each unit is 1000 times the previous one."""
    for unit in units[:-1]:
        if abs(value) < 999.5:
            return f"{value:.3g}{unit}"
        value /= 1000
    return f"{value:.3g}{units[-1]}" if abs(value) < 999.5 else f"{value:.0f}{units[-1]}"


def size(nbytes: float) -> str:
    return _scaled(nbytes, (" B", " kB", " MB", " GB", " TB"))


def rate(bytes_per_second: float) -> str:
    return f"{size(bytes_per_second)}/s"


def count(value: float) -> str:
    return _scaled(value, ("", "k", "M", "B"))


def seconds(value: float) -> str:
    return _scaled(value * 1e6, (" us", " ms", " s")) if value else "0 s"


def percent(fraction: float) -> str:
    return f"{fraction * 100:.3g}%"


def number(value: float) -> str:
    return f"{value:.5g}"


def clock(duration: float) -> str:
    minutes, rest = divmod(round(duration), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
