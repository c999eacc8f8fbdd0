"""NumPy arrays in JSON. NumPy is imported only when one is read.

Between covey's processes an array is marked text, so that it is an array again even where no type
asks for one. For other readers it is an object with `dtype`, `shape` and `data` in base64.
"""

import re
from binascii import a2b_base64, b2a_base64
from collections.abc import Mapping
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, get_args

from msgspec import Raw

from covey.protocol.values import map_leaves

ARRAY_MARK = b'"\\u0061rray\x7f'
_PREFIX = "array\x7f"
_MARKED = re.compile(re.escape(ARRAY_MARK) + rb'([^;"]*);([\d,]*);')
# The bytes of these kinds hold no pointers: booleans, numbers, times and text of a fixed width.
_KINDS = "biufcmMSU"

# While a payload is read: the buffers that came beside it, by the text that stands for each.
beside: ContextVar[Mapping[str, memoryview]] = ContextVar("beside", default=MappingProxyType({}))


def is_array_type(kind: Any) -> bool:
    """Subclasses are left out, since a mask or a unit would be lost."""
    return kind.__name__ in ("ndarray", "memmap") and kind.__module__ == "numpy"


def buffer_of(array: Any) -> memoryview:
    if array.dtype.kind not in _KINDS:
        raise TypeError(f"an array of {array.dtype} has no JSON form (send its `tolist()`)")
    return memoryview(array.ravel().view("u1"))


def marked_array(array: Any, content: bytes | memoryview) -> Raw:
    shape, text = ",".join(map(str, array.shape)), b2a_base64(content, newline=False)
    return Raw(b'%b%b;%b;%b"' % (ARRAY_MARK, array.dtype.str.encode(), shape.encode(), text))


def plain_array(array: Any) -> dict[str, Any]:
    return {"dtype": array.dtype.str, "shape": array.shape, "data": buffer_of(array)}


def without_marked_arrays(data: bytes) -> bytes:
    """JSON for a reader outside covey."""
    first, *rest = _MARKED.split(data)
    pieces = [first]
    for dtype, shape, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        pieces.append(b'{"dtype":"%b","shape":[%b],"data":"' % (dtype, shape))
        pieces.append(after.replace(b'"', b'"}', 1))
    return b"".join(pieces)


def read_array(plain: Any, kind: Any = None) -> Any:
    """An array from either of its forms or from nested lists, with the dtype that `kind` names."""
    try:
        import numpy
    except ImportError:
        raise ValueError("it holds a NumPy array; install numpy") from None

    named = [scalar for part in get_args(kind)[1:] for scalar in get_args(part)]
    wanted = named[0] if named and named[0] in numpy.sctypeDict.values() else None
    if isinstance(plain, list):
        array = numpy.array(plain)
        if array.dtype.kind not in "biuf" and not all(isinstance(x, str) for x in _items(plain)):
            raise ValueError("an array's items must be all numbers or all text")
        if not wanted:
            return array
        cast = array.astype(wanted)
        rounded = (
            cast.dtype.kind == "f" and array.dtype.kind in "iuf" and numpy.isfinite(cast).all()
        )
        if not rounded and not numpy.array_equal(cast, array):
            raise ValueError(f"an array of {cast.dtype} cannot hold these items")
        return cast
    if isinstance(plain, str) and plain.startswith(_PREFIX):
        name, sizes, text = plain[len(_PREFIX) :].split(";")
        shape = [int(size) for size in sizes.split(",") if size]
    elif isinstance(plain, dict) and plain.keys() == {"dtype", "shape", "data"}:
        name, shape, text = plain["dtype"], plain["shape"], plain["data"]
    else:
        raise ValueError("Expected an array: a list, or an object with dtype, shape and data")
    try:
        if (dtype := numpy.dtype(name)).kind not in _KINDS:
            raise ValueError(f"an array of {dtype} cannot be read")
        if wanted and not numpy.issubdtype(dtype, wanted):
            raise ValueError(f"Expected an array of {wanted.__name__}, got one of {dtype}")
        content = beside.get().get(text) or a2b_base64(text, strict_mode=True)
        return numpy.frombuffer(content, dtype).reshape(shape).copy()
    except (TypeError, SyntaxError) as error:
        raise ValueError(f"an array cannot be read: {error}") from None


def _items(plain: Any) -> list[Any]:
    return [item for part in plain for item in _items(part)] if type(plain) is list else [plain]


def load_arrays(value: Any, data: bytes, *, untyped: bool) -> Any:
    """`value`, which was read from `data`, with the arrays that no type asked for."""

    def read(leaf: Any) -> Any:
        if type(leaf) is not str or not leaf.startswith(_PREFIX):
            return leaf
        if not untyped:
            raise ValueError("Expected `str`, got an array")
        if b'"' + _PREFIX.encode() in data:
            raise ValueError("it holds both an array and text that reads as one")
        return read_array(leaf)

    return map_leaves(value, read)
