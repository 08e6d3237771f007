"""`python -m easyr1.main config=FILE key=value ...`"""

import sys

from easyr1.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
