"""Pages and notices between two processes that need know nothing else of each other."""

from gpunetio.link._link import Link

__all__ = ["Link"]
