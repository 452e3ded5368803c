"""Where Roundhouse's own files are."""

from pathlib import Path

PACKAGES_DIR = Path(__file__).resolve().parent.parent
# The folder that holds jobs/, static/ and templates/. A wheel keeps them out of the top of site-packages.
_in_wheel = PACKAGES_DIR / "dashboard" / "bundled"
BASE_DIR = _in_wheel if _in_wheel.is_dir() else PACKAGES_DIR
