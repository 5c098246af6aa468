"""Compares the planner's presets with published runs, for the table in docs/performance.md. It needs no GPU."""

from tests.support.published_runs import table

if __name__ == "__main__":
    print(table())
