"""Speech recognition recipes with exact, fast LF-MMI.

The public interface is what each subpackage's `__init__` lists in `__all__`. The modules inside a
subpackage are its implementation.
"""

__all__: list[str] = []
