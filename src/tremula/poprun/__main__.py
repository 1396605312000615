"""``python -m tremula.poprun``."""

import sys

from tremula.poprun.main import main

sys.exit(main())
