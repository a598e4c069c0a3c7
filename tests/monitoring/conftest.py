import sys
from pathlib import Path

import pytest
import yaml

# For `support`, which starts real groups.
sys.path.append(str(Path(__file__).parents[1] / "python"))


@pytest.fixture(scope="session")
def rule_groups():
    return yaml.safe_load((Path(__file__).parents[2] / "dashboards/alerts.yaml").read_text())["groups"]
