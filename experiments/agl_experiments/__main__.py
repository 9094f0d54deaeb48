import sys

from agl_experiments.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
