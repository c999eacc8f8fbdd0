"""Recognises the reducers that only add to a list or dict.

The engine does not call such a reducer. It extends the field in place and stores only the new
items, so a step's cost does not grow with the field. Any other reducer is given a deep copy of the
field, and its whole result is encoded. On a list of 10,000 small dicts, with InMemorySaver, a step
takes under 0.1 ms of CPU time with a recognised reducer and about 13 ms with another.

Users often write `lambda a, b: a + b` for `operator.add`. Calling a function cannot prove what it
does with other inputs, so its bytecode is compared with that of the examples below, which the same
interpreter compiled. They use no constant and no outside name, so equal bytecode means equal
behaviour. A reducer that is not recognised is slower, but still correct.
tests/workflows/test_reducers.py fails on a Python where any of this stops holding.
"""

import operator
from types import FunctionType
from typing import Any

CONCATENATIONS = (operator.add, operator.iadd, operator.concat, operator.iconcat)
LIST_REDUCERS = (*CONCATENATIONS, lambda a, b: a + b, lambda a, b: [*a, *b])
DICT_REDUCERS = (operator.or_, operator.ior, lambda a, b: a | b, lambda a, b: {**a, **b})


def appends_lists(reducer: Any) -> bool:
    return _identity(reducer) in map(_identity, LIST_REDUCERS)


def merges_dicts(reducer: Any) -> bool:
    return _identity(reducer) in map(_identity, DICT_REDUCERS)


def _identity(function: Any) -> Any:
    if type(function) is not FunctionType:
        return function
    return function.__code__.co_argcount, function.__code__.co_code
