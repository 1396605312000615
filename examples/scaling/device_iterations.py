"""Ten weight updates in each call."""

from common import Classifier, train

import poptorch

options = poptorch.Options().deviceIterations(10)
train(Classifier(), options)
