"""GLM-5, served through sglang.

The command line is the public interface. Every module of this package is private.
"""

__all__: list[str] = []
