import gc
import os

import pytest

os.environ.setdefault("PJRT_DEVICE", "CPU")


@pytest.fixture(autouse=True)
def nothing_pending():
    """Tensors that an earlier test left in a cycle would become part of this test's graphs."""
    import torch_xla

    gc.collect(1)
    torch_xla.sync(wait=True)
