"""Reporting on runs: live progress, metrics files, W&B, advice, comparisons and charts."""

from ds_tp.report.analysis.comparison import Comparison, compare_runs
from ds_tp.report.logging.run_log import RunLog
from ds_tp.report.plots.page import cost_svg, write_report
from ds_tp.report.run import Run, read_run

__all__ = ["Comparison", "Run", "RunLog", "compare_runs", "cost_svg", "read_run", "write_report"]
