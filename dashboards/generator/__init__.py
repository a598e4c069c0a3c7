"""Generates the dashboards and alerts: `python -m dashboards.generator`, from the repository's root."""
