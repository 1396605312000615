"""Two stages that take each micro-batch in turn."""

from common import Classifier, train

import poptorch

model = Classifier()
poptorch.BeginBlock(model.layers[2], ipu_id=1)
options = poptorch.Options().setExecutionStrategy(poptorch.ShardedExecution())
options.Tremula.mergeStages(False)
train(model, options)
