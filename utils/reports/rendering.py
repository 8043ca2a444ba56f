"""Rendering of the Jinja2 templates in `templates/` to HTML files."""

from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ..drawing import make_data_url
from ..files import open_atomic

TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")


@cache
def _get_environment() -> Environment:
    """Return the shared environment, which caches the compiled templates."""
    environment = Environment(
        loader=FileSystemLoader(TEMPLATE_DIRECTORY),
        autoescape=True,  # Class names, image IDs and split names are untrusted input.
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["data_url"] = make_data_url
    return environment


def write_html(path: Path, template_name: str, **context: object) -> None:
    """Render a template and write it atomically to `path` as UTF-8.

    Args:
        path: the output file.
        template_name: a file name in `TEMPLATE_DIRECTORY`. Its `data_url` filter embeds a PIL image.
        context: the template variables. Their values are HTML-escaped, and an undefined variable raises an error.
    """
    html = _get_environment().get_template(template_name).render(context)
    with open_atomic(path) as file:
        file.write(html.encode(errors="replace"))  # An undecodable file name contains lone surrogates.
