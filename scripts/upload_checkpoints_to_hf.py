#!/usr/bin/env python3
"""Publish checkpoints to a Hugging Face repository. The same as `easyr1 upload`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # a checkout needs no install
    from easyr1.cli.upload import main

    sys.exit(main(sys.argv[1:]))
