"""Crossdock for PyTorch."""

from crossdock.torch._pool import mem_pool

__all__ = ["mem_pool"]
