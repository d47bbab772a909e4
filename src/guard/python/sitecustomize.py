"""Starts gpulaunch's guard, then imports the `sitecustomize` that Python would have found without it.

Every Python that the job starts runs this file, so it must parse on all versions, including 2.7.
"""

import os
import sys

archive = os.path.dirname(__file__)
this_module = sys.modules.pop(__name__)
is_verbose = "verbose=1" in os.environ.get("GPULAUNCH_GUARD", "").split()
try:
    if sys.version_info >= (3, 8):  # noqa: UP036
        from gpulaunch_guard import startup

        startup.start(archive, is_verbose)
except Exception:
    # `start` handles its own errors, so the package itself failed to load.
    if is_verbose:
        sys.excepthook(*sys.exc_info())

while archive in sys.path:
    sys.path.remove(archive)
sys.path_importer_cache.pop(archive, None)
try:
    # If there is no other `sitecustomize`, `site` ignores the ImportError, as it always does.
    __import__(__name__)
finally:
    sys.modules.setdefault(__name__, this_module)
