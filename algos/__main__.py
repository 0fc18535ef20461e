import sys

from algos.cli import main

sys.exit(main())
