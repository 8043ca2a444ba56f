"""Self-contained HTML reports, rendered from the Jinja2 templates in `templates/`."""
