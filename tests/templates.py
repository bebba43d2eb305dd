"""Real chat and response templates from the `trl` package. Only its files are used, so it is installed alone."""

import ast
import importlib.metadata
import json
import re
from pathlib import Path


def real(name):
    folder = importlib.metadata.distribution("trl").locate_file("trl/chat_templates")
    return (Path(folder) / f"{name}.jinja").read_text(encoding="utf-8")


def real_response(name):
    """They are literals in a module, which is read and not imported."""
    module = Path(importlib.metadata.distribution("trl").locate_file("trl/chat_template_utils.py"))
    literal = re.search(rf"^{name}_template = (.*?^}})", module.read_text(encoding="utf-8"), re.M | re.S)[1]
    return json.dumps(ast.literal_eval(literal.replace("_XML_INLINE_VALUE_PARSER", '{"name": "text"}')))
