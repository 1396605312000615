"""Keep the optimiser's state out of the device's memory."""

from common import Classifier, train

import poptorch

options = poptorch.Options()
location = poptorch.TensorLocationSettings().useOnChipStorage(False)
options.TensorLocations.setOptimizerLocation(location)
trainer = train(Classifier(), options)

state = trainer.summary().optimizer_state.values()
print(f"{sum(x.nbytes for x in state if x.off_chip):,} bytes of optimiser state are off chip")
