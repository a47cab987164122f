"""`python -m indexattn` runs a model's attention layers on seeded data and checks them."""

import sys

from ._demo.cli import main

if __name__ == "__main__":
    sys.exit(main())
