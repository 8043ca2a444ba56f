from dataclasses import fields

import pytest
from support import ROOT

from frcnn.train import COMMANDS
from frcnn.utils import cli
from frcnn.utils.options_page import generate_options_page


def test_committed_page_equals_generated_page():
    committed_page = (ROOT / "docs/options.md").read_text("utf-8")
    assert committed_page == generate_options_page(COMMANDS), "run `python docs/generate_options.py`"


@pytest.mark.parametrize("command_name", COMMANDS)
def test_page_lists_every_option_of_a_command(command_name):
    command = COMMANDS[command_name]
    page = generate_options_page({command_name: command})
    for option in fields(cli.get_config_type(command)):
        assert f"| `{cli.format_flag(option)}` |" in page
