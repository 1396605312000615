"""Four copies of the model in one process, each with its own data."""

from common import Classifier, train

import poptorch

options = poptorch.Options().replicationFactor(4)
train(Classifier(), options)
