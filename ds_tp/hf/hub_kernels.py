"""Keeping out the kernels that transformers downloads from the hub for a model on a GPU.

They fail on a node with no network, would replace the `forward`s that we set, and have no place in a reference.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ds_tp.environment import variable_set

# RWKV asks for its kernel as it is built, whatever the settings say, and runs torch code if that fails.
_FETCHED_REGARDLESS = "kernels-community/rwkv"


@contextmanager
def without_hub_kernels() -> Iterator[None]:
    """Models that are built or loaded in this block get no hub kernels, unless the caller names one for attention."""
    from transformers.integrations import hub_kernels

    fetch = hub_kernels.get_kernel

    def get_kernel(kernel_name: str, *args: Any, **kwargs: Any) -> Any:
        if kernel_name == _FETCHED_REGARDLESS:
            raise ImportError(f"ds_tp does not fetch {kernel_name}.")
        return fetch(kernel_name, *args, **kwargs)

    hub_kernels.get_kernel = get_kernel
    try:
        with variable_set("USE_HUB_KERNELS", "0"):
            yield
    finally:
        hub_kernels.get_kernel = fetch


def remove_hub_kernels(model: Any) -> None:
    """Turn hub kernels off in a model that is loaded already, or each `train()` and `eval()` would fetch them."""
    from transformers import PreTrainedModel

    for module in model.modules():
        if isinstance(module, PreTrainedModel) and module.use_kernels:
            module.use_kernels = False
