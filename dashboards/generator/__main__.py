"""Writes the generated files, and the chart's copies of them."""

import argparse
import json
from pathlib import Path

import yaml
from grafana_foundation_sdk.cog.encoder import JSONEncoder

from . import alerts, fleet, group, memory

# Helm reads nothing outside a chart.
CHART_FILES = "charts/crossdock/files/monitoring"


def files() -> dict[str, str]:
    rules = "# Generated from dashboards/generator/alerts.py.\n" + yaml.safe_dump(
        alerts.rules(), sort_keys=False, width=120
    )
    made = {"dashboards/alerts.yaml": rules, f"{CHART_FILES}/alerts.yaml": rules}
    for name, dashboard in [("fleet", fleet.build()), ("group", group.build()), ("memory", memory.build())]:
        made[f"dashboards/{name}.json"] = json.dumps(dashboard, cls=JSONEncoder, sort_keys=True, indent=1) + "\n"
        made[f"{CHART_FILES}/{name}.json"] = json.dumps(dashboard, cls=JSONEncoder, sort_keys=True) + "\n"
    return made


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m dashboards.generator", description=__doc__)
    parser.add_argument("--into", type=Path, default=Path(__file__).parents[2], help="default: the repository")
    root = parser.parse_args().into
    for name, text in files().items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


if __name__ == "__main__":
    main()
