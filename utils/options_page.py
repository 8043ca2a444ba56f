"""Generation of docs/options.md from the commands and their config classes."""

from collections.abc import Iterable, Mapping
from dataclasses import Field
from typing import Any

from ..options import Options
from .cli import (
    Command,
    format_command_synopsis,
    format_flag,
    format_help_text,
    get_config_type,
    get_docstring_summary,
    group_options,
)

INTRODUCTION = """\
<!-- Generated from config.py and train.py by `python docs/generate_options.py`. Do not edit. -->

# Options

`python train.py COMMAND --help` prints the options of one command, and `python train.py --version` prints the version.
Once the package is installed, `frcnn COMMAND` works too.

- Write `--name=value`, with `-` or `_` in the name. Lists are comma-separated: `--anchor_scales=4,8,16`.
- A flag without a value is true, and `--flag=false` is false.
- An unknown or out-of-range option is an error before the command starts.
- The tables show every option with its default."""


def _parse_group_docstring(group: type[Options]) -> tuple[str, str]:
    """Return the title and note of `group`, whose docstring summary is "Title" or "Title (note about defaults)"."""
    title, _, note = get_docstring_summary(group).removesuffix(".").partition(" (")
    return title, note.removesuffix(")")


def _format_group_link(group: type[Options]) -> str:
    """Return a Markdown link to the section of `group`."""
    title, _ = _parse_group_docstring(group)
    anchor = "".join(character for character in title.lower() if character.isalnum() or character in " -_")
    return f"[{title.lower()}](#{anchor.replace(' ', '-')})"


def _format_option_table(options: Iterable[Field[Any]]) -> str:
    """Return a Markdown table with one row per field in `options`."""
    lines = ["| Option | Description |", "|---|---|"]
    for option in options:
        help_text = format_help_text(option).replace("<", "&lt;").replace("|", r"\|")
        lines.append(f"| `{format_flag(option)}` | {help_text} |")
    return "\n".join(lines)


def _get_inherited_groups(command: Command) -> list[type[Options]]:
    """Return the base classes from which the config class of `command` inherits at least one option."""
    config_type = get_config_type(command)
    return [group for group, _ in group_options(config_type) if group is not config_type]


def _get_declared_options(config_type: type[Options]) -> list[Field[Any]]:
    """Return the fields that `config_type` itself declares or overrides."""
    return dict(group_options(config_type)).get(config_type, [])


def _format_command_section(command_name: str, command: Command) -> str:
    """Return the section of `command`: its summary, links to its inherited groups, and its other options."""
    heading = f"## `{format_command_synopsis(command_name, command)}`"
    description = get_docstring_summary(command)
    if links := [_format_group_link(group) for group in _get_inherited_groups(command)]:
        description += f"\nIt also takes the options for {', '.join(links)}."
    table = _format_option_table(_get_declared_options(get_config_type(command)))
    return "\n\n".join([heading, description, table])


def _format_group_section(group: type[Options]) -> str:
    """Return the section of `group`, a base class of at least one command's config class."""
    title, note = _parse_group_docstring(group)
    paragraphs = [f"## {title}"]
    if note:
        paragraphs.append(f"{note[0].upper()}{note[1:]}. Explicit options take precedence over both.")
    paragraphs.append(_format_option_table(_get_declared_options(group)))
    return "\n\n".join(paragraphs)


def generate_options_page(commands: Mapping[str, Command]) -> str:
    """Return the Markdown of docs/options.md: one section per entry of `commands`, then one per inherited group."""
    groups = dict.fromkeys(group for command in commands.values() for group in _get_inherited_groups(command))
    sections = [INTRODUCTION]
    sections += [_format_command_section(command_name, command) for command_name, command in commands.items()]
    sections += [_format_group_section(group) for group in groups]
    return "\n\n".join(sections) + "\n"
