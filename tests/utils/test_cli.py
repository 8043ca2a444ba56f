import subprocess
import sys

import pytest
from support import run_cli

import frcnn
from frcnn.config import DashboardConfig
from frcnn.train import COMMANDS
from frcnn.utils import cli


def test_version_flag_prints_name_and_version(monkeypatch, capsys):
    monkeypatch.setattr(frcnn, "__version__", "1.2.3", raising=False)
    run_cli("--version")
    assert capsys.readouterr().out == "frcnn 1.2.3\n"


def test_version_flag_does_not_import_torch():
    script = (
        "import sys, frcnn, frcnn.train; frcnn.__version__ = '1.2.3'; frcnn.train.main(); print('torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, "--version"], text=True)
    assert output.splitlines() == ["frcnn 1.2.3", "False"]


def test_program_help_lists_every_command(capsys):
    run_cli("--help")
    indented_lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("  ")]
    assert [line.split()[0] for line in indented_lines] == list(COMMANDS)


@pytest.mark.parametrize(
    ("exception", "expected_code"),
    [(PermissionError(13, "Permission denied", "a.txt"), "error: a.txt: Permission denied"), (KeyboardInterrupt, 130)],
)
def test_os_error_and_interrupt_exit_without_traceback(exception, expected_code):
    def raise_exception(config: DashboardConfig):
        raise exception

    with pytest.raises(SystemExit) as exit_info:
        cli.run_command({"fail": raise_exception}, ["fail"])
    assert exit_info.value.code == expected_code
