"""The `compare` command: results are grouped by their options, then tabulated and plotted."""
