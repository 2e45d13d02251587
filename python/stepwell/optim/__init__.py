"""Drop-ins for `torch.optim`, with clipping, loss scaling and mixed precision inside the step."""

from stepwell.optim._adagrad import Adagrad
from stepwell.optim._adam import Adam, AdamW
from stepwell.optim._combined import Combined
from stepwell.optim._ftrl import FTRL
from stepwell.optim._lion import Lion
from stepwell.optim._muon import Muon
from stepwell.optim._options import DynamicLossScale
from stepwell.optim._rmsprop import RMSprop
from stepwell.optim._schedule_free import AdamWScheduleFree
from stepwell.optim._sgd import SGD

__all__ = [
    "FTRL",
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "AdamWScheduleFree",
    "Combined",
    "DynamicLossScale",
    "Lion",
    "Muon",
    "RMSprop",
]
