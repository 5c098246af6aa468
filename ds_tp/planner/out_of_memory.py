"""What to tell a user whose run has run out of memory."""

import psutil

from ds_tp.config import Config
from ds_tp.environment import ranks_on_node
from ds_tp.errors import UserError
from ds_tp.planner.auto import Device, cluster_of
from ds_tp.planner.nearest import nearest_fitting
from ds_tp.report import units


def suggest_layout(config: Config, *, names_all: bool) -> str:
    """`names_all` lists every choice and not only the changed ones, for a config file that names no layout."""
    ranks, device = ranks_on_node(), Device.of_this_rank(psutil.virtual_memory().total)
    node = cluster_of([device._replace(gpu=device.gpu and str(rank)) for rank in range(ranks)])
    usable, host, is_cpu = node.budget(ranks)
    try:
        found = nearest_fitting(config, usable, is_cpu, host_bytes=host, names_all=names_all)
    except UserError as refusal:
        return f"The planner cannot suggest a layout: {refusal}"
    if found is None:
        return "No layout on these ranks is expected to fit; ds-tp plan can try more ranks."
    overrides, need = found
    return f"The nearest layout that is expected to fit needs {units.size(need.total)} a rank: {' '.join(overrides)}"
