"""The `compare` command."""

import logging
from collections.abc import Sequence

from ...config import CompareConfig
from ..figures import get_figure_file_names
from ..outputs import open_output
from ..tables import write_table
from .curves import FIGURE_STEM, write_comparison_figure
from .results import read_results
from .settings import MAPDifference, Setting, compute_differences, group_results
from .table import ComparisonTable

logger = logging.getLogger(__name__)

TABLE_FILE_NAMES = {"markdown": "comparison.md", "csv": "comparison.csv", "latex": "comparison.tex"}


def _log_conclusions(settings: Sequence[Setting], differences: Sequence[MAPDifference]) -> None:
    """Log what the intervals of `differences`, those of `settings` after the first, mean."""
    for setting, (_, interval) in zip(settings[1:], differences, strict=True):
        if interval is None:
            continue
        lower, upper = interval
        if lower <= 0 <= upper:
            conclusion = "includes 0: the choice of evaluation images can explain the difference"
        else:
            conclusion = f"excludes 0: its mAP is {'higher' if lower > 0 else 'lower'} on images like these"
        logger.info(f"{setting.name} against {settings[0].name}: the interval {conclusion}.")
    if any(difference.interval for difference in differences):
        logger.info("An interval resamples the images, not the seeds. The standard deviation shows the seeds' effect.")


def compare_results(config: CompareConfig, arguments: Sequence[str]) -> str:
    """Write the tables and the figure of the directories in `arguments`, and return the table in `config.format`."""
    settings = group_results(read_results(arguments, config.split))
    file_names = [*TABLE_FILE_NAMES.values(), *get_figure_file_names(FIGURE_STEM)]
    with open_output("compare", config.out, file_names) as output:
        differences = compute_differences(settings)
        table = ComparisonTable.from_settings(settings, differences)
        texts = {"markdown": table.to_markdown(), "csv": table.to_csv(), "latex": table.to_latex()}
        for format_name, text in texts.items():
            write_table(output.staging_directory / TABLE_FILE_NAMES[format_name], text)
        write_comparison_figure(output.staging_directory, settings, config.split)
        output.commit()
    _log_conclusions(settings, differences)
    logger.info(f"The tables and the curves are in {output.directory}")
    return texts[config.format]
