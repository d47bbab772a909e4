"""Runs a function from a notebook on every GPU, in new processes that gpulaunch starts."""

from ._launcher import LaunchError, notebook_launcher

__all__ = ["LaunchError", "notebook_launcher"]
