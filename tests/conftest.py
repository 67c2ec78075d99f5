"""Runs each test that takes a device on every instruction set and GPU that this machine has."""

import pytest
import torch
from binding import HalfstepError, c, made, open_device

TARGETS = ["avx512bf16", "avx512", "avx2", "neon", "portable", "cuda"]


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    """The name of a device, with the environment set to match."""
    if request.param == "cuda":
        return "cuda"
    monkeypatch.setenv("HALFSTEP_ISA", request.param)
    return "cpu"


@pytest.fixture
def device(target):
    try:
        handle = open_device(target)
    except HalfstepError as error:
        if c.hst_error_status() != c.HST_UNSUPPORTED:
            raise
        pytest.skip(str(error))
    yield handle
    c.hst_device_free(handle)


@pytest.fixture
def context(device):
    torch.manual_seed(0)
    handle = made(c.hst_context_new(device, 1))
    yield handle
    c.hst_context_free(handle)
