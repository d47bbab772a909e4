"""Each test in this folder runs twice: with one launcher, and with two that share the same ranks."""

import contextlib

import pytest
from support.lifecycle import LifecycleJob


@pytest.fixture(params=[1, 2], ids=["one-node", "two-nodes"])
def job(box, request):
    with contextlib.closing(LifecycleJob(box, request.param)) as job:
        yield job
