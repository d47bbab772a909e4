"""Finds the Python versions that the guard is tested with. Run as a module, it installs missing ones."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from support import ROOT

OLD, SUPPORTED = ["2.7", "3.6", "3.7"], ["3.8", "3.9", "3.10", "3.11", "3.12", "3.13"]
INSTALLED = ROOT / "target/pythons"


def find(version):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    candidates = [
        *pyenv.glob(f"versions/{version}.*/bin/python"),
        Path(f"/usr/bin/python{version}"),
        INSTALLED / version / "bin/python",
    ]
    return next((path for path in candidates if path.exists()), None)


def install_missing():
    for version in OLD + SUPPORTED:
        if find(version):
            continue
        if not shutil.which("micromamba"):
            sys.exit(f"Python {version} is missing: install it with pyenv, or install micromamba")
        create = ["micromamba", "create", "--yes", "--quiet", "--prefix", INSTALLED / version]
        subprocess.run([*create, "--channel", "conda-forge", f"python={version}"], check=True)


if __name__ == "__main__":
    install_missing()
