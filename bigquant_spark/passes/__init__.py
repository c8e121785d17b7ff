"""The graph verifier, and the rewrites that fold and fuse nodes.

Exports are lazy, because loading a model needs only the verifier.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
