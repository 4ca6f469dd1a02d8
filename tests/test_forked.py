import subprocess
import sys

import psutil
import pytest

SCRIPT = """
import time
from lm_datamodule.base import forked
forked.spare_processes = lambda: 2
with forked.forked_map(abs, range(-9, 0)) as results:
    print([result for _, result in results], flush=True)
    time.sleep(60)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_results_keep_their_order_and_the_children_end_with_a_killed_parent():
    with subprocess.Popen([sys.executable, "-c", SCRIPT], stdout=subprocess.PIPE, text=True) as parent:
        assert parent.stdout.readline() == "[9, 8, 7, 6, 5, 4, 3, 2, 1]\n"
        assert len(psutil.Process(parent.pid).children()) == 2
        parent.kill()
        parent.communicate(timeout=20)  # which waits for every process that holds the pipe
