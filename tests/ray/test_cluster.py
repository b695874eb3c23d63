"""Real Ray clusters. Each scenario runs in namespaces of its own, with only loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from servers.isolation import UNSHARE
from support import ROOT, run

SHORT = ["own_cluster"]
LONG = ["replicas", "lost_node", "pipeline", "autoscaling", "application"]


@pytest.mark.parametrize(
    "scenario", [*SHORT, *(pytest.param(name, marks=pytest.mark.full) for name in LONG)]
)
def test_on_ray(scenario, tmp_path):
    probe = subprocess.run([*UNSHARE, "true"], capture_output=True, text=True)
    if probe.returncode:
        pytest.skip(f"Ray must not reach the network, and {probe.stderr.strip()}")
    env = os.environ | {"PYTHONPATH": f"{ROOT / 'tests'}:{ROOT / 'benchmarks'}"}
    script = Path(__file__).with_name("scenarios.py")
    assert run(sys.executable, script, scenario, tmp_path, env=env).endswith("passed\n")
