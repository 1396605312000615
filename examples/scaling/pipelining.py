"""Two stages that work on different micro-batches."""

from common import Classifier, train

import poptorch

model = Classifier()
poptorch.BeginBlock(model.layers[2], ipu_id=1)
options = poptorch.Options()
options.Training.gradientAccumulation(6)
options.Tremula.mergeStages(False)  # Keep the stages apart even on one device.
train(model, options)
