"""Draws the panels for a set of runs."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element, tostring

from ds_tp.conventions import AXES
from ds_tp.report import svg
from ds_tp.report.labels import label_runs
from ds_tp.report.panels import ACTIVATIONS, BYTES_BY_AXIS, EXPOSED_BY_AXIS, Panel
from ds_tp.report.run import Run

BARS_NOTE = "Bars show one rank in a mean step, without the warm-up step. Exposed time is time that compute waited."


def draw(panel: Panel, runs: Sequence[Run], width: int) -> Element | None:
    """None when no run has anything to show."""
    labels = label_runs(runs)
    if panel.curve:
        curves = [run.series(panel.pattern) for run in runs]
        return svg.line_chart(panel.title, labels, curves, panel.unit, width) if any(curves) else None
    bars = panel.select({key for run in runs for row in run.rows for key in row})
    means = {name: [sum(map(run.mean, bars[name])) for run in runs] for name in sorted(bars, key=_axis_order)}
    used = {name: values for name, values in means.items() if any(values)}
    return svg.bar_chart(panel.title, labels, used, panel.unit, width) if used else None


def _axis_order(name: str) -> tuple[list[bool], str]:
    return [not name.startswith(axis) for axis in AXES], name


def cost_svg(runs: Sequence[Run]) -> str:
    """An SVG file of its own: bytes and exposed time by axis, beside the activation memory that they buy."""
    width, margin, pitch = 270, 20, 20
    panels = (BYTES_BY_AXIS, EXPOSED_BY_AXIS, ACTIVATIONS)
    charts = [chart for panel in panels if (chart := draw(panel, runs, width)) is not None]
    top = margin + pitch * len(runs) + 12
    bottom = top + max((int(chart.attrib["height"]) for chart in charts), default=0)

    page = svg.canvas(margin + len(panels) * (width + margin), bottom + 2 * margin)
    page.set("xmlns", "http://www.w3.org/2000/svg")
    svg.add(page, "rect", width="100%", height="100%", rx=8, fill="white")  # stays legible on a dark page
    for index, label in enumerate(label_runs(runs)):
        y = margin + index * pitch
        svg.add(page, "rect", x=margin, y=y, width=12, height=12, rx=2, fill=svg.color(index))
        svg.add(page, "text", label, x=margin + 20, y=y + 10.5, font_size=13, fill=svg.INK)
    for index, chart in enumerate(charts):
        svg.add(page, "g", transform=f"translate({margin + index * (width + margin)} {top})").append(chart)
    svg.add(page, "text", BARS_NOTE, x=margin, y=bottom + margin + 4)
    return tostring(page, encoding="unicode") + "\n"
