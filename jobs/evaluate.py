"""`xmr evaluate` for `ray job submit`, with the same arguments."""

import sys

from xmr.cli.app import main

if __name__ == "__main__":
    main(["evaluate", *sys.argv[1:]])
