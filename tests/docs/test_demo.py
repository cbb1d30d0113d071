import os
import re
import subprocess
import sys

import psutil

from support.servers import ROOT, wait_until


def test_the_demo_pays_every_seller_once_and_leaves_nothing_behind(tmp_path):
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    demo = [sys.executable, ROOT / "examples/payouts/demo.py"]
    done = subprocess.run(demo, cwd=tmp_path, env=environment, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
    assert (done.stdout.count("Committed"), done.stdout.count("Absent, final")) == (2, 2)
    assert re.search(r"made: +200\n.*twice: +0\n.*never paid: +0\n", done.stdout)
    assert list(tmp_path.iterdir()) == []

    def survivors():
        found = psutil.process_iter(["environ"])
        return [p for p in found if (p.info["environ"] or {}).get("TMPDIR") == str(tmp_path)]

    wait_until(lambda: not survivors(), "the demo's processes to end")
