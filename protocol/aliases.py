"""Lets a pydantic model read what it writes: one-way aliases and computed fields."""

from collections import abc
from functools import lru_cache
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from covey.protocol.annotations import hints_of
from covey.protocol.values import is_pydantic, is_record, types_in

Path = list[str | int]


def _paths(kind: Any, name: str, field: Any) -> list[Path]:
    """The places where a model looks for one field."""
    alias, config = field.validation_alias, getattr(kind, "model_config", {})
    if alias is None or config.get("validate_by_alias") is False:
        return [[name]]
    choices = getattr(alias, "choices", [alias])
    paths: list[Path] = [getattr(choice, "path", [choice]) for choice in choices]
    by_name = config.get("populate_by_name") or config.get("validate_by_name")
    return [*paths, [name]] if by_name else paths


@lru_cache(maxsize=1024)
def _layout(kind: Any) -> tuple[dict[str, tuple[str, Any, list[Path]]], set[str]]:
    """By the key that is written: each field's name, type and paths. Then the computed keys."""
    fields = {
        field.serialization_alias or name: (name, field.annotation, _paths(kind, name, field))
        for name, field in getattr(kind, "__pydantic_fields__", {}).items()
    }
    if hasattr(kind, "__dataclass_fields__"):  # outside a model, msgspec writes it, by name
        fields = {found[0]: found for found in fields.values()} | fields
    computed = kind.__pydantic_decorators__.computed_fields
    return fields, {found.info.alias or name for name, found in computed.items()}


def keys_of(kind: Any) -> dict[str, str | None]:
    """Every key that a model reads or writes, and the field that it fills as a whole, if any."""
    fields, computed = _layout(kind)
    keys: dict[str, str | None] = dict.fromkeys(computed)
    for name, _, paths in fields.values():
        keys |= {str(path[0]): name if len(path) == 1 else None for path in paths}
    return keys | {key: name for key, (name, _, _) in fields.items()}


def reshapes(kind: Any) -> bool:
    """Whether a model has a validator that sees its input whole, and so may use any key."""
    validators = kind.__pydantic_decorators__.model_validators.values()
    return any(found.info.mode != "after" for found in validators)


def is_one_way(kind: Any) -> bool:
    """Whether some model in `kind` writes a key that it does not read."""
    layouts = [_layout(k) for k in types_in(kind) if isinstance(k, type) and is_pydantic(k)]
    return any(
        computed or any([key] not in paths for key, (_, _, paths) in fields.items())
        for fields, computed in layouts
    )


def readable(kind: Any, plain: Any) -> Any:
    """`plain`, with each value where the models in `kind` look for it."""
    if not isinstance(plain, dict | list):
        return plain
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return readable(parts[0], plain)
    if origin in (Union, UnionType):
        return readable(max(parts, key=lambda member: _fit(member, plain)), plain)
    if getattr(kind, "__pydantic_root_model__", False):
        return readable(kind.model_fields["root"].annotation, plain)
    if isinstance(plain, list):
        if origin is tuple and len(parts) == len(plain) and ... not in parts:
            return list(map(readable, parts, plain))
        return [readable(parts[0], item) for item in plain] if parts else plain
    if is_pydantic(kind):
        return _readable_model(kind, plain)
    if is_record(kind):
        hints = hints_of(origin or kind)
        return {key: readable(hints.get(key), part) for key, part in plain.items()}
    return {key: readable(parts[-1], part) for key, part in plain.items()} if parts else plain


def _fit(member: Any, plain: Any) -> float:
    if get_origin(member) is Annotated:
        return _fit(get_args(member)[0], plain)
    if isinstance(plain, dict) and is_pydantic(member):
        fields, computed = _layout(member)
        return 1 / (1 + len(plain.keys() ^ {*fields, *computed}))
    origin = get_origin(member)
    is_mapping = isinstance(origin, type) and issubclass(origin, abc.Mapping)
    return 0 if origin and is_mapping == isinstance(plain, dict) else -1


def _readable_model(kind: Any, plain: dict[str, Any]) -> dict[str, Any]:
    fields, computed = _layout(kind)
    result = {key: part for key, part in plain.items() if key not in fields and key not in computed}
    for key, (_, annotation, paths) in fields.items():
        if key in plain:
            _put(result, [key] if [key] in paths else paths[0], readable(annotation, plain[key]))
    return result


def _put(holder: Any, path: Path, part: Any) -> None:
    step, *rest = path
    if isinstance(step, int):
        holder.extend([None] * (max(step + 1, -step) - len(holder)))
    elif step not in holder:
        holder[step] = None
    if holder[step] is None:
        holder[step] = part if not rest else [] if isinstance(rest[0], int) else {}
    if rest and isinstance(holder[step], list if isinstance(rest[0], int) else dict):
        _put(holder[step], rest, part)
