"""The benchmarks' slow network is as slow as it says."""

import json
import os
import subprocess

from support import ROOT, command


def test_no_round_trip_is_quicker_than_two_delays(tmp_path):
    program = tmp_path / "delay_line"
    subprocess.run(["cc", "-O2", "-pthread", ROOT / "benches/peers/delay_line.c", "-o", program], check=True)
    bench = command("bench", "--round-trip", "--sizes", "4Mi", "--seconds", 0, "--json")
    run = command("run", "-n", 2, "--transport", "tcp", "--", *bench)
    environment = {**os.environ, "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}
    printed = subprocess.check_output([program, "20000", *run], env=environment, timeout=120)
    assert json.loads(printed)["results"][0]["median_us"] > 40_000
