"""Each process keeps its share of the optimiser's state.

poprun --num-instances 2 --num-replicas 2 python sharded_state.py
"""

from common import Classifier, train

import popdist
import popdist.poptorch
import poptorch

popdist.init()
options = popdist.poptorch.Options().randomSeed(0)
location = poptorch.TensorLocationSettings().useReplicatedTensorSharding(True)
options.TensorLocations.setOptimizerLocation(location)
trainer = train(Classifier(), options)

state = trainer.summary().optimizer_state.values()
print(f"This instance holds {sum(x.nbytes for x in state):,} bytes of optimiser state")
