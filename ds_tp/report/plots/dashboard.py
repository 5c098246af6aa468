"""Building a W&B workspace from the panels, for `ds-tp dashboard`."""

from typing import TYPE_CHECKING

from ds_tp.errors import RunError, UserError
from ds_tp.report.logging.wandb_mirror import logged_in
from ds_tp.report.plots.panels import SECTIONS, Panel

if TYPE_CHECKING:
    from wandb_workspaces.workspaces import Workspace

GROUP_BY = ("layout", "tp_mode", "cp_mode")


def build_workspace(entity: str, project: str, name: str) -> "Workspace":
    """Build the workspace in memory. This needs no account and no network."""
    try:
        from wandb_workspaces import workspaces
        from wandb_workspaces.reports.v2 import LinePlot
    except ImportError:
        raise UserError("The dashboard needs wandb-workspaces: pip install wandb-workspaces") from None

    def plot(panel: Panel) -> LinePlot:
        if panel.parts:
            return LinePlot(title=panel.title, y=list(panel.parts), plot_type="stacked-area")
        if panel.is_family:
            return LinePlot(title=panel.title, metric_regex=f"^{panel.pattern}$")
        return LinePlot(title=panel.title, y=[panel.pattern])

    sections = [
        workspaces.Section(name=title, is_open=True, panels=list(map(plot, panels)))
        for title, panels in SECTIONS.items()
    ]
    grouping = workspaces.RunsetSettings(groupby=[workspaces.Config(key) for key in GROUP_BY])
    return workspaces.Workspace(entity=entity, project=project, name=name, sections=sections, runset_settings=grouping)


def save_workspace(workspace: "Workspace") -> str:
    """Save the workspace as a new view, and return its URL. Without an entity, the user's default is used."""
    import wandb

    if not logged_in():
        raise UserError("You are not logged in to W&B. Run `wandb login`, or use `ds-tp report` for local charts.")
    try:
        workspace.entity = workspace.entity or wandb.Api().default_entity
        return workspace.save().url
    except Exception as error:  # the library has no common class for its own errors and the client's
        raise RunError(f"W&B did not save the dashboard: {error}") from error
