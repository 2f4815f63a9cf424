"""`python -m xmr`."""

from xmr.cli.app import main

main()
