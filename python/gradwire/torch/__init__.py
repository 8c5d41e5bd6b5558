"""gradwire in a PyTorch script. Importing this registers the back end "gradwire".

import gradwire.torch as gw

dist.init_process_group("gradwire")
model = gw.DistributedDataParallel(model)
optimizer = gw.Adam(model.parameters())
"""

import torch

if torch.__version__ < "2.16.0.dev0":
    raise ImportError(f"gradwire.torch needs PyTorch 2.16 or later, not {torch.__version__}")

from ._adam import Adam, AdamW
from ._backend import register as _register
from ._linear import linear
from ._parallel import DistributedDataParallel
from ._plan import LayerPlan
from ._profile import Profile, profile

__all__ = ["Adam", "AdamW", "DistributedDataParallel", "LayerPlan", "Profile", "linear", "profile"]

_register()
