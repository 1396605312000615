"""``python -m tremula.cli``."""

import sys

from tremula.cli.main import main

sys.exit(main())
