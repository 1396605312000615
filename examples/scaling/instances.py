"""Several processes: poprun --num-instances 2 --num-replicas 4 python instances.py"""

from common import Classifier, train

import popdist
import popdist.horovod as hvd
import popdist.poptorch

popdist.init()
model = Classifier()
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
options = popdist.poptorch.Options().randomSeed(0)
train(model, options)
