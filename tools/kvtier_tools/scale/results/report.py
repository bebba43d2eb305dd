"""A result as one HTML file, which loads nothing and runs nothing."""

import base64
from importlib.resources import files

import jinja2

from kvtier_tools.scale.results import charts
from kvtier_tools.scale.results.result import Result
from kvtier_tools.scale.results.table import table


def html_report(result: Result) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["image"] = lambda svg: f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    template = environment.from_string((files("kvtier_tools.scale") / "report.html.jinja").read_text("utf-8"))
    varied = [axis for axis in ("workers", "rate") if len({getattr(run, axis) for run in result.runs}) > 1]
    headings, rows = table(result.runs)
    return template.render(result=result, headings=headings, rows=rows, axes=varied or ["workers"], charts=charts)
