"""Regenerate docs/options.md. Run this after changing an option or a command, with the checkout installed editable."""

from pathlib import Path

from frcnn.train import COMMANDS
from frcnn.utils.options_page import generate_options_page

if __name__ == "__main__":
    Path(__file__).with_name("options.md").write_text(generate_options_page(COMMANDS), "utf-8", newline="\n")
