"""Parts that work alone in any TorchRL program. `__init__.pyi` lists them."""

import lazy_loader

# Importing torch takes seconds, so each name is imported when it is first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
