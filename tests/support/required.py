"""What a test does if the machine lacks something that the full test run needs."""

import os

import pytest


def missing(reason):
    """Skips the test. Under `.ci/run`, which sets the variable, it fails the test instead."""
    (pytest.fail if os.environ.get("TESTS_REQUIRE_ALL") == "1" else pytest.skip)(reason)
