import pytest
import torch
from machine import IS_STAND_IN


@pytest.fixture
def group_of_one(tmp_path_factory):
    store = tmp_path_factory.mktemp("group") / "store"
    torch.distributed.init_process_group("gloo" if IS_STAND_IN else "nccl", f"file://{store}", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()
