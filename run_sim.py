"""`python run_sim.py FLAGS` is `fedsim run FLAGS`."""

import sys

from fedsim.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["run", *sys.argv[1:]]))
