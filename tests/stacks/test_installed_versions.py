"""The stack under test is the one that `support/stacks.py` describes."""

import os
from importlib import metadata

import pytest
import trl

from support.stacks import STACKS

NAME = os.environ.get("FASTMM_STACK")


@pytest.mark.every_release
@pytest.mark.skipif(NAME is None, reason="the main environment pins nothing")
def test_installing_fastmm_replaced_nothing_that_was_there():
    stack = STACKS[NAME]
    pinned = dict(package.split("==") for package in stack.libraries.packages.split())
    assert {name: metadata.version(name).partition("+")[0] for name in pinned} == pinned
    assert stack.trl in (None, trl.__version__)
