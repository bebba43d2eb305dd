"""Real chat templates, as the `trl` package ships them. Only its files are used, so it is installed alone."""

import importlib.metadata
from pathlib import Path


def real(name):
    folder = importlib.metadata.distribution("trl").locate_file("trl/chat_templates")
    return (Path(folder) / f"{name}.jinja").read_text(encoding="utf-8")
