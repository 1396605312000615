"""Eight micro-batches in each weight update."""

from common import Classifier, train

import poptorch

options = poptorch.Options()
options.Training.gradientAccumulation(8)
train(Classifier(), options)
