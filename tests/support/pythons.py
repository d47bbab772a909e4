"""Real Python interpreters, and mock installations with only the files that gpulaunch reads."""

import subprocess
import sys
from pathlib import Path

from support import python_versions
from support.required import missing

REAL = Path(sys.executable).resolve()
LIB = f"lib/python{sys.version_info.major}.{sys.version_info.minor}"
SITE = f"{LIB}/site-packages"


def python(version):
    """A real interpreter of this version, such as "3.8"."""
    return python_versions.find(version) or missing(f"Python {version} is not installed")


def make_venv(box, name="venv", system_site=False):
    """A virtual environment that runs. Returns its root."""
    box.write(f"{name}/pyvenv.cfg", f"home = {REAL.parent}\ninclude-system-site-packages = {system_site}\n")
    root = box.path / name
    (root / SITE).mkdir(parents=True)
    (root / "bin").mkdir()
    (root / "bin/python").symlink_to(REAL)
    return root


def make_installation(box, name, *folders):
    """The folders of a Python installation, with an interpreter that does nothing. Returns its prefix."""
    root = box.path / name
    for folder in ("bin", SITE, *folders):
        (root / folder).mkdir(parents=True)
    (root / "bin/python").write_bytes(Path("/bin/true").read_bytes())
    (root / "bin/python").chmod(0o755)
    return root


def add_torch(site, version="2.5.1", cuda="12.4", hip=None, architectures=None):
    torch = site / "torch"
    (torch / "lib").mkdir(parents=True)
    (torch / "__init__.py").touch()
    (torch / "version.py").write_text(f"__version__ = {version!r}\ncuda = {cuda!r}\nhip = {hip!r}\n")
    if architectures:
        source = f'const char *other = "other", *list = "{architectures}";'
        shared_library(torch / "lib/libtorch_python.so", source)
    return torch


def shared_library(path, source, *options):
    path.parent.mkdir(parents=True, exist_ok=True)
    compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-x", "none", "-o", path, *options]
    subprocess.run(compiler, input=source, text=True, check=True)
    return path
