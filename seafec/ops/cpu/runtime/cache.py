"""Numba's disk cache, made harmless: an entry that is damaged or cannot be written only costs a compilation."""

import hashlib
import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from numba.core import caching, serialize, types
from numba.core.ccallback import CFunc


def cached_cfunc(function: Callable[[Any], None]) -> Any:
    """`function` as a C function of one pointer."""
    compiled: Any = CFunc(function, ((types.voidptr,), types.void), {}, {})
    with suppress(RuntimeError, OSError):  # no folder is writable
        compiled._cache = _Cache(function)
    compiled.compile()
    return compiled


class _CheckedEntries(caching.CompileResultCacheImpl):
    """Machine code with a wrong byte in it unpickles well, and then ends the process or gives wrong numbers."""

    def reduce(self, result: Any) -> tuple[bytes, bytes]:
        content = serialize.dumps(super().reduce(result))
        return self._checksum(content), content

    def rebuild(self, context: Any, entry: tuple[bytes, bytes]) -> Any:
        checksum, content = entry
        return super().rebuild(context, pickle.loads(content)) if checksum == self._checksum(content) else None

    def _checksum(self, content: bytes) -> bytes:
        return hashlib.sha256(self.filename_base.encode() + content).digest()


class _Cache(caching.FunctionCache):
    _impl_class = _CheckedEntries

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # unpickling garbage can raise anything
            with suppress(OSError):
                self.flush()  # saving reads the index first, so a damaged one would stay for good
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(Exception):
            super().save_overload(signature, result)
