import sys

from ignite_zero._cli import main

if __name__ == "__main__":
    sys.exit(main())
