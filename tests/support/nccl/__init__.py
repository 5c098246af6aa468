"""What a CPU can check of the GPU path."""

from contextlib import contextmanager
from unittest import mock

from ds_tp.comm import meter
from ds_tp.kernels.attention.cudnn import CudaCudnn
from ds_tp.kernels.attention.flash import CudaFlash
from tests.support.nccl.attention_operators import attending_with
from tests.support.nccl.checker import nccl_rules
from tests.support.nccl.events import HostDevice


@contextmanager
def as_on_gpus(**options):
    """The NCCL branches under the checker, CUDA's attention kernels, and the meter's CUDA clock."""
    with (
        attending_with(CudaFlash(), on_fixed_shapes=CudaCudnn()),
        HostDevice().as_cuda(),
        # The CPU's clock would wait for each transfer at once, on a thread, and so hide a missing wait.
        mock.patch.object(meter, "HostClock", lambda: meter.CudaClock(None)),
        nccl_rules(**options) as checker,
    ):
        yield checker
