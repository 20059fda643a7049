"""The two training loops, and what surrounds a run. `__init__.pyi` lists the exports."""

import lazy_loader

# Importing torch takes seconds, so each name is imported when it is first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
