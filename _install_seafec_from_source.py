"""The first module of ours that a YOLO checkpoint names. Stored files hold this name, so it can never change.

Ultralytics asks pip for any module that a checkpoint misses, and we do not own `seafec` on PyPI. No index can host a
name that starts with an underscore, and this one tells whoever reads the error what to do.
"""

from seafec.integrations.ultralytics import SeafecConv

__all__ = ["SeafecConv"]
