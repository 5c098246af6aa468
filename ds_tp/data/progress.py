"""A progress bar on stderr."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

Report = Callable[[float], None]  # takes the fraction of the work that is done, from 0 to 1


@contextmanager
def progress_bar(title: str, shown: bool) -> Iterator[Report]:
    """Show a bar while the block runs. In a log file, print a line every 10% instead, at most once a second."""
    console = Console(stderr=True, quiet=not shown)
    tenths, quiet_until = 0, 0.0
    with Progress(console=console, disable=not console.is_terminal, redirect_stdout=False) as bar:
        task = bar.add_task(escape(title), total=1)

        def report(done: float) -> None:
            nonlocal tenths, quiet_until
            bar.update(task, completed=done)
            if not console.is_terminal and int(done * 10) > tenths and time.monotonic() >= quiet_until:
                tenths, quiet_until = int(done * 10), time.monotonic() + 1
                console.out(f"{title}: {done:.0%}", highlight=False)

        yield report
