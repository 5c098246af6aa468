"""What the ranks' fork server imports once."""

from unittest import mock

import torch

# torch refuses CUDA in a fork of a process that has counted the devices, which transformers does as it loads.
with mock.patch.object(torch._C, "_cuda_getDeviceCount", lambda: 8):
    import tests.support.preload  # noqa: F401
