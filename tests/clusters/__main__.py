import os
import subprocess
import sys

from tools.chaos.network import enter_sandbox

enter_sandbox()
tests = subprocess.Popen([sys.executable, "-m", "pytest", *sys.argv[1:]])
while (ended := os.wait())[0] != tests.pid:  # process 1 reaps the orphans
    pass
sys.exit(os.waitstatus_to_exitcode(ended[1]))
