"""gradwire for Python. `gradwire.torch` has what a PyTorch script needs."""

from ._library import Error, InputError, PeerError, features, version

__version__ = version()
__all__ = ["Error", "InputError", "PeerError", "features"]
