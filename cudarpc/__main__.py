"""`python -m cudarpc`, which is the `cudarpc` command."""

import sys

from cudarpc._cli import main

if __name__ == "__main__":
    sys.exit(main())
