"""The command-line interface: help text, argument parsing and error reporting.

This module imports neither torch nor NumPy, so that `--help`, `--version` and option errors are fast.
"""

import contextlib
import inspect
import io
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import Field, fields
from typing import Any

import fire

from ..options import InputError, Options, format_option, suggest_closest_match
from .console import log_to_console

Command = Callable[..., None]  # Called with a config and then the positional arguments.

HELP_FLAGS = ("--help", "-h")
HELP_LINE_WIDTH = 110
FLAG_COLUMN_WIDTH = 32
COMMAND_COLUMN_WIDTH = 11
SIGINT_EXIT_CODE = 130


def get_config_type(command: Command) -> type[Options]:
    """Return the class that annotates the `config` parameter of `command`."""
    config_type: type[Options] = inspect.signature(command).parameters["config"].annotation
    return config_type


def _get_positional_parameters(command: Command) -> list[inspect.Parameter]:
    """Return the parameters of `command` that follow `config`."""
    return list(inspect.signature(command).parameters.values())[1:]


def _get_option_names(command: Command) -> set[str]:
    """Return the field names of the config class of `command`."""
    return {option.name for option in fields(get_config_type(command))}


def group_options(config_type: type[Options]) -> Iterator[tuple[type[Options], list[Field[Any]]]]:
    """Yield the fields of `config_type` grouped by the class that declares them, in method resolution order."""
    remaining_options = {option.name: option for option in fields(config_type)}
    for group in config_type.__mro__:
        names = [name for name in inspect.get_annotations(group) if name in remaining_options]
        if names:
            yield group, [remaining_options.pop(name) for name in names]


def get_docstring_summary(documented_object: object) -> str:
    """Return the first line of the docstring of `documented_object`, a command or a config class."""
    return (inspect.getdoc(documented_object) or "").partition("\n")[0]


def format_flag(option: Field[Any]) -> str:
    """Return `option` with its default value, as in `--min_size=600`."""
    return format_option(option.name, option.default)


def format_help_text(option: Field[Any]) -> str:
    """Return the help text of `option`, followed by its choices, if it has any."""
    help_text = str(option.metadata["help"])
    if choices := option.metadata["choices"]:
        help_text += f" One of {', '.join(choices)}."
    return help_text


def format_command_synopsis(command_name: str, command: Command) -> str:
    """Return `command_name` followed by the positional arguments of `command`, as in `explain IMAGE`."""
    tokens = [command_name]
    for parameter in _get_positional_parameters(command):
        suffix = "..." if parameter.kind is parameter.VAR_POSITIONAL else ""
        tokens.append(parameter.name.upper() + suffix)
    return " ".join(tokens)


def get_program_name() -> str:
    """Return the shell command that invokes this program, for use in messages."""
    return f"python {sys.argv[0]}" if sys.argv[0].endswith("train.py") else "frcnn"


def _format_command_help(command_name: str, command: Command) -> str:
    """Return the output of `COMMAND --help`."""
    usage = f"usage: {get_program_name()} {format_command_synopsis(command_name, command)} [--option=value ...]"
    lines = [usage, "", get_docstring_summary(command)]
    for group, options in group_options(get_config_type(command)):
        lines += ["", f"{get_docstring_summary(group).removesuffix('.')}:"]
        for option in options:
            line = f"  {format_flag(option):<{FLAG_COLUMN_WIDTH}}  {format_help_text(option)}"
            lines.append(textwrap.fill(line, HELP_LINE_WIDTH, subsequent_indent=" " * (FLAG_COLUMN_WIDTH + 4)))
    return "\n".join(lines)


def _format_program_help(commands: Mapping[str, Command]) -> str:
    """Return the output of `--help`, which lists `commands`."""
    program_name = get_program_name()
    lines = ["Faster R-CNN in PyTorch.", "", f"usage: {program_name} COMMAND [--option=value ...]", ""]
    for command_name, command in commands.items():
        lines.append(f"  {command_name:<{COMMAND_COLUMN_WIDTH}}{get_docstring_summary(command)}")
    lines += [
        "",
        f"`{program_name} COMMAND --help` lists a command's options. `{program_name} --version` prints the version.",
        "Option names accept - or _, and list values are comma-separated.",
    ]
    return "\n".join(lines)


def _format_version() -> str:
    """Return the output of `--version`."""
    from .. import __version__

    return f"frcnn {__version__}"


def _parse_arguments(arguments: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """Split `arguments` into positional arguments and options. A value is a string, or True for a bare flag.

    Fire only tokenizes here. If it called the command, it would infer the types of the values, and it would report an
    unknown flag only after the command had run.
    """
    positional_arguments: list[str] = []
    options: dict[str, Any] = {}

    @fire.decorators.SetParseFn(str)
    def collect_arguments(*args: str, **kwargs: str) -> None:
        positional_arguments.extend(args)
        for name, value in kwargs.items():
            options[name] = True if value == "True" else value  # Fire passes "True" for a bare flag.

    has_fire_separator = "--" in arguments or "-" in arguments
    if not has_fire_separator:
        with contextlib.suppress(fire.core.FireExit), contextlib.redirect_stderr(io.StringIO()):
            fire.Fire(collect_arguments, list(arguments))
            return positional_arguments, options
    raise InputError(f"cannot read the arguments '{' '.join(arguments)}'; expected options of the form --name=value")


def _reject_options_of_other_commands(
    commands: Mapping[str, Command], command_name: str, options: Mapping[str, Any]
) -> None:
    """Raise `InputError` if one of `options` is valid only for `commands` other than `command_name`."""
    for option_name in sorted(options.keys() - _get_option_names(commands[command_name])):
        accepting_commands = [name for name, command in commands.items() if option_name in _get_option_names(command)]
        if accepting_commands:
            raise InputError(f"unknown option --{option_name}; it belongs to {', '.join(accepting_commands)}")


def _validate_argument_count(command_name: str, command: Command, positional_arguments: Sequence[str]) -> None:
    """Raise `InputError` if `positional_arguments` has too few or too many elements for `command`."""
    parameters = _get_positional_parameters(command)
    if parameters and not positional_arguments:
        help_command = f"{get_program_name()} {command_name} --help"
        raise InputError(f"{command_name} needs {parameters[0].name.upper()}; see `{help_command}`")
    is_variadic = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)
    if len(positional_arguments) > len(parameters) and not is_variadic:
        extra_argument = positional_arguments[len(parameters)]
        raise InputError(f"unexpected argument '{extra_argument}'; expected options of the form --name=value")


def _dispatch_command(commands: Mapping[str, Command], arguments: Sequence[str]) -> None:
    """Print the help or the version, or validate `arguments` and call the command that they name."""
    if not arguments or arguments[0] in (*HELP_FLAGS, "help"):
        print(_format_program_help(commands))
        return
    if arguments[0] == "--version":
        print(_format_version())
        return

    command_name, *command_arguments = arguments
    if command_name not in commands:
        suggestion = suggest_closest_match(command_name, commands)
        raise InputError(f"unknown command '{command_name}'; expected one of {', '.join(commands)}{suggestion}")
    command = commands[command_name]
    if any(flag in command_arguments for flag in HELP_FLAGS):
        print(_format_command_help(command_name, command))
        return

    positional_arguments, options = _parse_arguments(command_arguments)
    _reject_options_of_other_commands(commands, command_name, options)
    config = get_config_type(command)(**options)
    _validate_argument_count(command_name, command, positional_arguments)
    command(config, *positional_arguments)


def run_command(commands: Mapping[str, Command], arguments: Sequence[str]) -> None:
    """Run one command. An `InputError` or `OSError` exits with a message instead of a traceback.

    Args:
        commands: the command functions, keyed by command name.
        arguments: the command line without the program name.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The console's encoding may not cover all class names.
    try:
        with log_to_console(force=True):
            _dispatch_command(commands, arguments)
    except InputError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(SIGINT_EXIT_CODE)
