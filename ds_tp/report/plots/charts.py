"""Drawing the panels of a set of runs as SVG, with matplotlib."""

import io
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from ds_tp.conventions import AXES
from ds_tp.report import units
from ds_tp.report.analysis.tables import PER_TOKENS, is_unequal, label_runs, scales_of
from ds_tp.report.plots.panels import Panel
from ds_tp.report.run import Run

BARS_NOTE = "Bars show one rank in a mean step, without the warm-up step. Exposed time is time that compute waited."
INK, MUTED, GRID = "#1f2430", "#667085", "#e4e7ec"

_RUN_COLORS = ("#2563eb", "#ea7a0c", "#0f9d6b", "#c026a3", "#7c5cd6", "#0e9ab5", "#8a6d1d", "#d92d20", "#667085")
# Grey for waiting on data, teal for rollouts, blues for compute, warm colours for transfers, and reds for idle time.
_PART_COLORS = (
    "#98a2b3",
    "#0e9ab5",
    "#1e4fa3",
    "#5b8fe0",
    "#a9c7f5",
    "#f2a33c",
    "#f7d154",
    "#5fb98a",
    "#b48ede",
    "#e0564a",
    "#8f2a25",
)
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "ds_tp",  # the same runs give the same file
    "text.parse_math": False,  # a $ in a label must not start a formula
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.titlesize": 10,
    "axes.axisbelow": True,
    "figure.constrained_layout.use": True,
    "legend.frameon": False,
    **dict.fromkeys(("text.color", "axes.titlecolor"), INK),
    **dict.fromkeys(("axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"), MUTED),
    **dict.fromkeys(("axes.edgecolor", "grid.color", "xtick.color", "ytick.color"), GRID),
    **dict.fromkeys(("axes.spines.top", "axes.spines.right"), False),
}
_WIDTH, _BAR = 4.9, 0.19  # inches
_MAX_POINTS = 300

Bars = dict[str, list[float]]


def color(index: int) -> str:
    return _RUN_COLORS[index % len(_RUN_COLORS)]


def draw(panel: Panel, runs: Sequence[Run]) -> str | None:
    """Return the panel as an `<svg>` element, or None if no run has anything to show."""
    bars = {} if panel.curve else bars_of(panel, runs)
    if not (any(np.isfinite(run.rows.column(panel.pattern)).any() for run in runs) if panel.curve else bars):
        return None
    with _styled():
        if panel.curve:
            _curves((figure := Figure((_WIDTH, 2.5))).subplots(), panel, runs)
        elif panel.parts:
            _stacks((figure := Figure((2 * _WIDTH, 0.95 + 2.4 * _BAR * len(runs)))).subplots(), panel, bars, runs)
        else:
            _bars((figure := Figure((_WIDTH, _height(bars, runs)))).subplots(), panel, bars, runs)
        return _svg(figure)


def draw_together(panels: Sequence[Panel], runs: Sequence[Run]) -> str:
    """Draw several bar charts side by side, with a legend."""
    charts = [(panel, bars_of(panel, runs)) for panel in panels]
    with _styled():
        figure = Figure((2 * _WIDTH, max(_height(bars, runs) for _, bars in charts) + 0.5 + 0.2 * len(runs)))
        for axes, (panel, bars) in zip(figure.subplots(1, len(charts)), charts, strict=True):
            _bars(axes, panel, bars, runs)
        swatches = [Patch(color=color(index)) for index in range(len(runs))]
        figure.legend(swatches, label_runs(runs), loc="outside upper left")
        figure.supxlabel(BARS_NOTE, fontsize=9, color=MUTED)
        return _svg(figure)


def bars_of(panel: Panel, runs: Sequence[Run]) -> Bars:
    """Return each run's value for each bar of the panel, leaving out bars that are zero in all runs."""
    keys = panel.select(panel.parts or dict.fromkeys(key for run in runs for key in run.rows.keys))
    factors = [getattr(scale, panel.grows_with) if panel.grows_with else 1 for scale in scales_of(runs)]
    bars = {
        name: [factor * sum(map(run.mean, keys[name])) for run, factor in zip(runs, factors, strict=True)]
        for name in (keys if panel.parts else sorted(keys, key=_axis_order))
    }
    return {name: values for name, values in bars.items() if any(values)}


def _axis_order(name: str) -> tuple[list[bool], str]:
    return [not name.startswith(axis) for axis in AXES], name


def _height(bars: Bars, runs: Sequence[Run]) -> float:
    return 0.45 + _BAR * len(bars) * (len(runs) + 0.8)


def _curves(axes: Axes, panel: Panel, runs: Sequence[Run]) -> None:
    """Draw a metric over the steps. A long run shows the mean of each span of steps, in a band from min to max."""
    for index, run in enumerate(runs):
        values = run.rows.column(panel.pattern)
        steps, values = run.steps[np.isfinite(values)], values[np.isfinite(values)]
        firsts = np.arange(0, len(values), max(1, len(values) // _MAX_POINTS))
        sizes = np.diff(firsts, append=len(values))
        middles, means = (np.add.reduceat(each, firsts) / sizes for each in (steps, values))
        axes.plot(middles, means, color=color(index), linewidth=1.3, marker="." if len(values) < 12 else None)
        if len(firsts) < len(values):
            least, greatest = (extreme.reduceat(values, firsts) for extreme in (np.minimum, np.maximum))
            axes.fill_between(middles, least, greatest, color=color(index), alpha=0.22, linewidth=0)
        if index and run.is_part and run.path == runs[index - 1].path:
            axes.axvline(run.steps[0] - 0.5, color=color(index), linewidth=1, linestyle="--", gid="change")
    axes.set(title=panel.title, xlabel="step")
    if panel.unit is not units.number:  # a speed or a time, whose noise would otherwise fill the chart
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.yaxis.set_major_formatter(_formatter(panel))
    axes.grid(axis="y")


def _bars(axes: Axes, panel: Panel, bars: Bars, runs: Sequence[Run]) -> None:
    pitch = len(runs) + 0.8
    for index in range(len(runs)):
        values = [of_runs[index] for of_runs in bars.values()]
        drawn = axes.barh(np.arange(len(bars)) * pitch + index, values, 0.85, color=color(index))
        axes.bar_label(drawn, [panel.unit(value) if value else "" for value in values], padding=3, fontsize=8)
    axes.set_yticks(np.arange(len(bars)) * pitch + (len(runs) - 1) / 2, list(bars))
    axes.set(title=_title(panel, runs), xticks=[], xmargin=0.2)
    axes.spines["bottom"].set_visible(False)
    axes.invert_yaxis()


def _stacks(axes: Axes, panel: Panel, bars: Bars, runs: Sequence[Run]) -> None:
    ends, colors = np.zeros(len(runs)), _PART_COLORS[0 if len(panel.parts) == len(_PART_COLORS) else 2 :]
    for name, shade in zip(panel.parts.values(), colors, strict=False):
        if name in bars:
            drawn = axes.barh(range(len(runs)), bars[name], 0.7, left=ends, color=shade, label=name)
            ends += bars[name]
    axes.bar_label(drawn, [panel.unit(end) if end else "not logged" for end in ends], padding=4)
    axes.set_yticks(range(len(runs)), [textwrap.fill(label, 44, max_lines=3) for label in label_runs(runs)])
    axes.set(title=_title(panel, runs), xlim=(0, 1.1 * ends.max()))
    axes.xaxis.set_major_formatter(_formatter(panel))
    axes.invert_yaxis()
    axes.figure.legend(loc="outside lower right", ncols=5)


def _title(panel: Panel, runs: Sequence[Run]) -> str:
    return f"{panel.title}, {PER_TOKENS}" if panel.grows_with and is_unequal(runs) else panel.title


def _formatter(panel: Panel) -> Callable[[float, float], str]:
    return lambda value, _: panel.unit(value)


@contextmanager
def _styled() -> Iterator[None]:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the reader's fonts draw the text
        yield


def _svg(figure: Figure) -> str:
    figure.savefig(text := io.StringIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]
