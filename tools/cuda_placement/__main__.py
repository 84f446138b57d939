"""Starts the listing in a process that has the GPU build and the do-nothing libraries."""

import subprocess
import sys

from tools import cuda_placement
from tools.cuda_placement import libraries, models

if {"-h", "--help"} & set(sys.argv):
    sys.exit(cuda_placement.__doc__)
paths = sys.argv[1:] or models.usual()
command = [sys.executable, "-m", "tools.cuda_placement.listing", *paths]
sys.exit(subprocess.run(command, env=libraries.environment()).returncode)
