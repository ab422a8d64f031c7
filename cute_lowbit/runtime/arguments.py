"""A kernel's arguments are one NamedTuple, which may hold others.

A plan fills it with buffers and Python numbers, and the kernel finds the DSL's values under the same names.
"""

from collections.abc import Iterator
from typing import Annotated, Any, get_args, get_origin, get_type_hints

Pointer = Annotated[Any, "Int64"]
"""A buffer's address, or 0 for None."""
Int = Annotated[Any, "Int32"]
Long = Annotated[Any, "Int64"]
Float = Annotated[Any, "Float32"]
Optional = Annotated[Any, ()]
"""An empty tuple, unless the kernel's own `layout` has others in its place."""


def flatten(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        for inner in value:
            yield from flatten(inner)
    else:
        yield value


def dsl_types(layout: Any) -> Any:
    """The NamedTuple, with the name of its DSL type in place of each value."""
    if get_origin(layout) is Annotated:
        return get_args(layout)[1]
    if get_origin(layout) is tuple:
        return tuple(map(dsl_types, get_args(layout)))
    return layout(*map(dsl_types, get_type_hints(layout, include_extras=True).values()))


def unflatten(like: Any, values: Iterator[Any]) -> Any:
    if not isinstance(like, tuple):
        return next(values)
    inner = [unflatten(each, values) for each in like]
    return tuple(inner) if type(like) is tuple else type(like)(*inner)
