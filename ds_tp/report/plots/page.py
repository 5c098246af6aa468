"""The HTML report: one file that needs no script and no network."""

from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from ds_tp.errors import UserError
from ds_tp.outputs import replace_file
from ds_tp.report.analysis.advice import advice_lines
from ds_tp.report.analysis.comparison import Comparison
from ds_tp.report.analysis.tables import UNEQUAL_WORK, is_unequal, label_runs, run_costs
from ds_tp.report.plots.panels import ACTIVATIONS, BYTES_BY_AXIS, EXPOSED_BY_AXIS, SECTIONS
from ds_tp.report.run import Run

# A file that starts with this is an earlier report, and may be overwritten.
OPENING = '<!doctype html>\n<html lang="en">\n<meta name="generator" content="ds-tp report">\n'

TEMPLATE = """\
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>ds-tp report: {{ models }}</title>
<style>
  body { font: 15px/1.5 system-ui, sans-serif; color: {{ charts.INK }}; background: white;
         max-width: 1000px; margin: 40px auto; padding: 0 20px }
  h1 { font-size: 26px; margin: 0 }
  h2 { font-size: 18px; margin: 32px 0 16px; padding-bottom: 6px; border-bottom: 1px solid {{ charts.GRID }} }
  h1, .note, .legend, .advice { overflow-wrap: anywhere }
  .note { color: {{ charts.MUTED }}; font-size: 13px; margin: 6px 0 }
  .advice { margin: 20px 0; padding: 12px 16px; background: #f3f5f8; border-radius: 6px }
  .advice p { margin: 6px 0 }
  .advice b { display: inline-block; margin-right: 24px; font-weight: 600 }
  code { display: block; margin-top: 4px; font-size: 13px; user-select: all }
  .scroll { overflow-x: auto; margin-top: 16px }
  table { width: 100%; border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
  th { color: {{ charts.MUTED }}; font-weight: 500 }
  th, td { padding: 7px 0 7px 20px; text-align: right; border-bottom: 1px solid {{ charts.GRID }} }
  td { white-space: nowrap }
  tr > :first-child { padding-left: 0; text-align: left; white-space: normal; min-width: 150px }
  i { display: inline-block; width: 11px; height: 11px; margin-right: 8px; border-radius: 2px }
  .legend { position: sticky; top: 0; display: flex; flex-wrap: wrap; gap: 2px 24px; margin: 20px 0 -20px;
            padding: 10px 0; background: white; font-size: 14px }
  .charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 420px), 1fr)); gap: 20px 40px }
  figure { margin: 0 }
  .wide { grid-column: 1 / -1 }
  svg { width: 100%; height: auto }
</style>
{% macro swatch(index) %}<i style="background: {{ charts.color(index) }}"></i>{% endmacro %}
<h1>{{ models }}</h1>
{% for run in runs %}
<p class="note">{{ run.path }}: steps {{ run.steps[0] }} to {{ run.steps[-1] }},
  last loss {{ "%.4f" | format(run.trained_ends[1].loss) }}
  {%- if run.skipped_steps %}, {{ run.skipped_steps | length }} skipped as non-finite{% endif %}.
  {% for segment in run.segments %}
  {{ "Resumed as" if not loop.first }} {{ label_runs([segment])[0] }}.
  {% endfor %}</p>
{% endfor %}
{% if comparison %}<p class="advice">{{ comparison.advice }}</p>{% endif %}
<div class="scroll"><table>
  <tr>{% for name in table[0] %}<th>{{ name }}</th>{% endfor %}</tr>
{% for row in table[1:] %}
  <tr><td>{{ swatch(loop.index0) }}{{ row[0] }}</td>{% for cell in row[1:] %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}
</table></div>
<p class="note">Step time is the median; the rest are means for one rank in one step. {{ unequal_work }}
  {% if comparison %}{{ comparison.loss_note }}.{% endif %}</p>
<h2>What to change</h2>
{% for lines, indices in advice.items() %}
<div class="advice">
  {% for index in indices if labels | length > 1 %}<b>{{ swatch(index) }}{{ labels[index] }}</b>{% endfor %}
  {% for text, overrides in lines %}
  <p>{{ text }}{% if overrides %}<code>{{ overrides }}</code>{% endif %}</p>
  {% endfor %}
</div>
{% endfor %}
<div class="legend">{% for label in labels %}<span>{{ swatch(loop.index0) }}{{ label }}</span>{% endfor %}</div>
{% for title, drawn in sections.items() if drawn %}
<h2>{{ title }}</h2>
<div class="charts">{% for panel, svg in drawn %}
  <figure aria-label="{{ panel.title }}"{% if panel.parts %} class="wide"{% endif %}>{{ svg | safe }}</figure>
{% endfor %}</div>
{% endfor %}
<p class="note" style="margin-top: 32px">{{ charts.BARS_NOTE }} A dashed line marks a resume that changed the cost.
  A long curve shows means, in a band from the least value to the greatest.</p>
</html>
"""


def write_report(runs: Sequence[Run], path: str | Path, comparison: Comparison | None = None) -> None:
    """Write the runs' charts, costs and advice to an HTML file."""
    path = Path(path)
    if path.exists() and not _is_report(path):
        raise UserError(f"{path} exists and is not an earlier report. Remove it, or choose another name.")
    from ds_tp.report.plots import charts  # a training run should not wait for matplotlib

    segments = [segment for run in runs for segment in run.segments]
    advice: dict[tuple[tuple[str, str], ...], list[int]] = {}
    for index, segment in enumerate(segments):
        advice.setdefault(tuple(advice_lines(segment)), []).append(index)
    template = Environment(autoescape=True, trim_blocks=True, undefined=StrictUndefined).from_string(TEMPLATE)
    html = template.render(
        models=", ".join(dict.fromkeys(run.model_name for run in runs)),
        runs=runs,
        labels=label_runs(segments),
        table=comparison.rows if comparison else run_costs(segments),
        unequal_work=UNEQUAL_WORK * is_unequal(segments),
        comparison=comparison,
        advice=advice,
        sections={
            title: [(panel, svg) for panel in panels if (svg := charts.draw(panel, segments))]
            for title, panels in SECTIONS.items()
        },
        label_runs=label_runs,
        charts=charts,
    )
    replace_file(path, [OPENING, html])


def cost_svg(runs: Sequence[Run]) -> str:
    """Return a standalone SVG of the bytes and the exposed time by axis, next to the activation memory."""
    from ds_tp.report.plots import charts

    return charts.draw_together((BYTES_BY_AXIS, EXPOSED_BY_AXIS, ACTIVATIONS), runs)


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.read(len(OPENING)) == OPENING
