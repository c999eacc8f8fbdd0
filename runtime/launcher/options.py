"""A role's `options`, read as the type that its factory asks for."""

from typing import Any

from msgspec import inspect

from covey.protocol import ConfigError, InvalidPayload, decode, encode, suggest


class BadOption(ConfigError):
    """`place` holds the keys that lead to the mistake."""

    def __init__(self, problem: str, place: tuple[str, ...] = ()) -> None:
        self.place = place
        super().__init__(problem)


def read_options(given: dict[str, Any], kind: Any) -> Any:
    try:
        return decode(encode(_matched(given, inspect.type_info(kind), ())), kind)
    except InvalidPayload as error:
        problem = str(error).replace("The payload is not", "The options are not", 1)
        raise BadOption(f"{problem.rstrip('.')}. Correct them.") from None


def _matched(given: Any, kind: inspect.Type, place: tuple[str, ...]) -> Any:
    """Respell each key as its field is spelled. An unknown key is refused as a likely typo."""
    match kind, given:
        case inspect.Metadata(), _:
            return _matched(given, kind.type, place)
        case inspect.UnionType(types=(only, inspect.NoneType())), _:
            return _matched(given, only, place)
        case inspect.CollectionType(), list():
            return [_matched(item, kind.item_type, place) for item in given]
        case inspect.DictType(), dict():
            return {key: _matched(v, kind.value_type, (*place, key)) for key, v in given.items()}
        case inspect.StructType(
            tag_field=None
        ) | inspect.DataclassType() | inspect.TypedDictType(), dict():
            return _fields(given, {field.encode_name: field.type for field in kind.fields}, place)
    return given


def _fields(
    given: dict[str, Any], fields: dict[str, inspect.Type], place: tuple[str, ...]
) -> dict[str, Any]:
    spellings = {folded(name): name for name in fields}
    table: dict[str, Any] = {}
    for key, value in given.items():
        name, here = key if key in fields else spellings.get(folded(key)), (*place, key)
        if name is None:
            raise BadOption(f"There is no option {key!r}. {suggest(key, fields)}", here)
        if name in table:
            raise BadOption("This option is given twice. Remove one.", here)
        table[name] = _matched(value, fields[name], here)
    return table


def folded(key: str) -> str:
    """Keys are read in any letter case, and with - for _."""
    return key.lower().replace("-", "_")
