"""``horovod.torch`` is another name for ``popdist.horovod``."""

import sys

import popdist.horovod
from tremula.compat.notices import notify

notify("horovod.torch is supplied by popdist.horovod.")
sys.modules[__name__] = popdist.horovod
