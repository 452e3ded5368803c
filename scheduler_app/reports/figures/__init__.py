"""Plotly figures as plain dicts, drawn alike by the pages and by the HTML export."""

from importlib.util import find_spec
from pathlib import Path


def plotly_script() -> Path:
    """plotly.js as the installed package carries it, found without the slow import."""
    package = find_spec("plotly")
    assert package and package.origin
    return Path(package.origin).parent / "package_data" / "plotly.min.js"
