"""Smoky Quartz: from raw Chinese, English and code to a language model, with the whole trail."""

import lazy_loader

# `quartz --help` must not wait for Arrow, nor `clean` for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
