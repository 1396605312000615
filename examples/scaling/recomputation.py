"""Keep one activation, and compute the others again for the backward pass."""

from common import Classifier, train

import poptorch

model = Classifier()
model.layers[1].register_forward_hook(lambda _, __, y: poptorch.recomputationCheckpoint(y))
train(model, poptorch.Options())
