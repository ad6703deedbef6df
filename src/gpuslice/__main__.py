"""Runs the command line for `python -m gpuslice`."""

from gpuslice.cli.app import main

main()
