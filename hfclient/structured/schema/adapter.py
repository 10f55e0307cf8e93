"""Validate JSON as a Python type, with Pydantic.

Pydantic's validator is wrong for a model's answers in three ways, which are mended in a copy of its core
schema. It checks the items of an `Iterable` only as they are read. It takes any object at all for a class
whose fields all have defaults. And it accepts no JSON for some values of a `Literal` or an enum. The copy
also bounds the parts that can take exponential time.
"""

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

import pydantic
from pydantic_core import PydanticCustomError, SchemaError, SchemaValidator, core_schema, to_jsonable_python
from typing_extensions import TypeAliasType

from hfclient.errors import UsageError, Violation
from hfclient.isolation import expect_delay
from hfclient.structured.schema.budget import bounded_pattern, counted_union, within_budget

_Node = dict[str, Any]
_FIELDS = ("model-fields", "typed-dict", "dataclass-args")
_UNKNOWN_KEYS = "unknown_keys"
_TAG = "\0known keys"  # Pydantic puts it in each error's location, from which it is removed
_LIBRARIES = ("builtins", "datetime", "uuid")  # whose functions are quick, and safe to call twice
_BRIEF_CHARACTERS = 50_000
_MAX_ERRORS = 10_000


def adapter_for(kind: Any, config: pydantic.ConfigDict | None = None) -> pydantic.TypeAdapter[Any]:
    if isinstance(kind, pydantic.TypeAdapter):
        return kind
    refuse_pydantic_v1(kind)
    try:
        return _with_config(kind, config) if config else pydantic.TypeAdapter(kind)
    except SchemaError:  # Rust's regex engine has no look-arounds or back-references
        return _with_config(kind, {**(config or {}), "regex_engine": "python-re"})


def _with_config(kind: Any, config: Any) -> pydantic.TypeAdapter[Any]:
    """Pydantic refuses a config for a dataclass or a `TypedDict`, and takes one for an alias of it."""
    make_alias: Any = TypeAliasType
    return pydantic.TypeAdapter(make_alias(getattr(kind, "__name__", "Answer"), kind), config=config)


def refuse_pydantic_v1(thing: object) -> None:
    """Raise if `thing` is a class from `pydantic.v1`, or an instance of one."""
    kind = thing if isinstance(thing, type) else type(thing)
    kind = getattr(kind, "__pydantic_model__", kind)  # a dataclass of version 1 wraps a model
    if any(base.__module__.startswith("pydantic.v1") for base in kind.__mro__):
        raise UsageError(
            f"{kind.__name__} is built on pydantic.v1, and hfclient reads only the types of Pydantic 2.",
            code="pydantic_v1",
            hint="Import from pydantic instead of pydantic.v1, or pass a JSON schema: Model.schema().",
        )


def validator_for(adapter: pydantic.TypeAdapter[Any]) -> Callable[[str], Any]:
    """A function from JSON text to a value, which raises `pydantic.ValidationError`."""
    if not adapter.pydantic_complete:  # `defer_build`, or a forward reference
        adapter.rebuild()
    mender = _Mender()
    # Only the validator has the adapter's config in the core's terms. A plugin, such as Logfire, wraps it.
    original: Any = getattr(adapter.validator, "_schema_validator", adapter.validator)
    schema, config, *_ = original.__reduce__()[1]
    mended = mender.mend(schema, config or {})
    validate: Callable[[str], Any] = adapter.validate_json
    if mender.changed:  # or else each nested model would be read by its own validator, which is not mended
        validate = SchemaValidator(mended, config, _use_prebuilt=False).validate_json

    def run(text: str) -> Any:
        if mender.may_be_slow or len(text) > _BRIEF_CHARACTERS:
            expect_delay()  # before it starts, since a user's validator must run only once
        return within_budget(validate, text) if mender.changed else validate(text)

    return run


def violations(error: pydantic.ValidationError) -> list[Violation]:
    if error.error_count() > _MAX_ERRORS:  # nested unions multiply them, and listing them would take seconds
        return [Violation(loc=(), msg=f"it has {error.error_count():,} faults", type="too_many_errors")]
    return [
        Violation(loc=tuple(step for step in one["loc"] if step != _TAG), msg=one["msg"], type=one["type"])
        for one in error.errors()
    ]


class _Items(list[Any]):
    """The items of an `Iterable` or `Generator`. Pydantic's serialiser, like some callers, wants `next()`."""

    _position = 0

    def __next__(self) -> Any:
        if self._position >= len(self):
            self._position = 0  # so that a model can be dumped twice
            raise StopIteration
        self._position += 1
        return self[self._position - 1]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)  # users' pickles must not name a private class


class _Mender:
    """Copies a core schema, and replaces the nodes that validate wrongly or without bound."""

    def __init__(self) -> None:
        self.changed = False
        self.may_be_slow = False
        self._iterables = 0
        self._references = 0

    def mend(self, original: _Node, config: _Node) -> Any:
        config, iterables = original.get("config", config), self._iterables
        references = self._references
        node = {key: self._mend_part(key, value, config) for key, value in original.items()}
        refuse_pydantic_v1(node.get("default"))
        if isinstance(function := node.get("function"), dict):
            refuse_pydantic_v1(_owner(function["function"]))
        if node.get("custom_init") and self._iterables > iterables:
            raise UsageError(
                f"{node['cls'].__name__} has its own __init__, so its Iterable would go unchecked.",
                hint="Use a list, or model_post_init.",
            )
        reference = {"ref": node.pop("ref")} if "ref" in node else {}
        if _runs_user_code(node):
            self.may_be_slow = True
        replacement = self._replacement(node, config, self._references - references)
        if replacement is not None:
            self.changed = True
        return {**(replacement or node), **reference}

    def _mend_part(self, key: str, value: Any, config: _Node) -> Any:
        """Only these keys hold schemas. Others hold data, such as defaults."""
        if (key == "schema" or key.endswith("_schema")) and isinstance(value, dict):
            return self.mend(value, config)
        if key not in ("choices", "steps", "fields", "definitions") and not key.endswith("_schema"):
            return value
        if isinstance(value, dict):
            return {name: self._mend_item(item, config) for name, item in value.items()}
        if isinstance(value, list):
            return [self._mend_item(item, config, in_union=key == "choices") for item in value]
        return value

    def _mend_item(self, item: Any, config: _Node, *, in_union: bool = False) -> Any:
        if isinstance(item, tuple):  # a union's choice, and its name in errors
            return self.mend(item[0], config), item[1]
        if not isinstance(item, dict):
            return item
        mended = self.mend(item, config)
        if in_union and mended["type"] != item["type"]:
            return mended, item["cls"].__name__ if "cls" in item else item["type"]
        return mended

    def _replacement(self, node: _Node, config: _Node, references_inside: int) -> Any:
        match node.get("type"):
            case "definition-ref":
                self._references += 1
            case "union" if references_inside > 1:  # each may be tried, at each level of a recursion
                self.may_be_slow = True
                return counted_union(node, _TAG)
            case "str" if _has_python_pattern(node, config):
                self.may_be_slow = True
                return bounded_pattern(node, config)
            case "generator":
                self._iterables += 1
                return core_schema.no_info_after_validator_function(_Items, node | {"type": "list"})
            case "literal" if _differ_from_json(node["expected"]):
                return _by_json_value(node["expected"])
            case "enum" if _differ_from_json(member.value for member in node["members"]):
                values = [(to_jsonable_python(member), member.value) for member in node["members"]]
                return core_schema.no_info_before_validator_function(
                    functools.partial(_look_up, values), node
                )
            case "tagged-union" if tags := _differ_from_json(node["choices"]):
                more = {to_jsonable_python(tag): node["choices"][tag] for tag in tags}
                return node | {"choices": more | node["choices"]}
            case "model" if node.get("custom_init"):
                return _require_a_field_to_be_set(node, config)
            case kind if kind in _FIELDS and (keys := _optional_keys(node, config)):
                return _require_a_known_key(node, keys)
        return None


def _has_python_pattern(node: _Node, config: _Node) -> bool:
    """Rust's engine, which Pydantic uses otherwise, takes linear time."""
    engine = node.get("regex_engine", config.get("regex_engine"))
    return "pattern" in node and (isinstance(node["pattern"], re.Pattern) or engine == "python-re")


def _runs_user_code(node: _Node) -> bool:
    if node.get("custom_init") or node.get("post_init"):
        return True
    validator = node["function"]["function"] if isinstance(node.get("function"), dict) else None
    return any(
        callable(function) and str(getattr(function, "__module__", None)).partition(".")[0] not in _LIBRARIES
        for function in (validator, node.get("default_factory"), node.get("discriminator"))
    )


def _owner(function: Any) -> object:
    """The class whose validator this is, if any."""
    if isinstance(function, functools.partial) and function.args:
        return function.args[0]
    return getattr(function, "__self__", None)


def _differ_from_json(values: Iterable[Any]) -> list[Any]:
    return [value for value in values if to_jsonable_python(value) != value]


def _look_up(pairs: list[tuple[Any, Any]], key: Any) -> Any:
    """Not a dict, since a key may be a list, and `True` is not 1."""
    found = (new for old, new in pairs if old == key and isinstance(old, bool) == isinstance(key, bool))
    return next(found, key)


def _by_json_value(expected: list[Any]) -> Any:
    """A `Literal` that compares JSON values, and so names those in its error."""
    to_json = [
        (value, to_jsonable_python(value)) for value in expected
    ]  # a user's validator may give the value itself
    from_json = [(written, value) for value, written in to_json]
    literal = core_schema.literal_schema([written for written, _ in from_json])
    inner = core_schema.no_info_before_validator_function(functools.partial(_look_up, to_json), literal)
    return core_schema.no_info_after_validator_function(functools.partial(_look_up, from_json), inner)


def _optional_keys(node: _Node, config: _Node) -> list[str]:
    """The keys that a class reads, if it requires none of them and ignores all others."""
    if (node.get("extra_behavior") or config.get("extra_fields_behavior")) in ("allow", "forbid"):
        return []
    fields, keys = node["fields"], []
    for name, field in fields.items() if isinstance(fields, dict) else ((one["name"], one) for one in fields):
        if not field.get("init", True):
            continue
        if field["schema"]["type"] != "default" and field.get("required", node.get("total", True)):
            return []
        aliases = first_keys(field) if config.get("validate_by_alias", True) else []
        keys += aliases
        if not aliases or config.get("validate_by_name"):
            keys.append(name)
    return keys


def first_keys(field: _Node) -> list[str]:
    """The key at which each of a field's aliases starts. An alias is a key, a path, or a list of paths."""
    alias = field.get("validation_alias")
    if not isinstance(alias, list):
        return [] if alias is None else [alias]
    return [path[0] for path in alias] if isinstance(alias[0], list) else [alias[0]]


def _has_only_unknown_keys(value: object, keys: list[str]) -> bool:
    return isinstance(value, dict) and bool(value) and value.keys().isdisjoint(keys)


def _unknown_keys_message(keys: list[str]) -> str:
    return f"Object has keys, and none of those expected: {', '.join(keys)}"


def _require_a_known_key(node: _Node, keys: list[str]) -> Any:
    """A union of one choice. A before-validator would hand on Python objects, which are read unlike JSON."""
    return core_schema.tagged_union_schema(
        {_TAG: node},
        discriminator=lambda value: None if _has_only_unknown_keys(value, keys) else _TAG,
        custom_error_type=_UNKNOWN_KEYS,
        custom_error_message=_unknown_keys_message(keys),
    )


def _require_a_field_to_be_set(node: _Node, config: _Node) -> Any:
    """A model's own `__init__` runs the unmended validator, and may rename keys, so its result is judged."""
    fields = node["schema"]
    while fields["type"] != "model-fields" and ("schema" in fields or _TAG in fields.get("choices", ())):
        fields = fields["schema"] if "schema" in fields else fields["choices"][_TAG]
    if fields["type"] != "model-fields" or not (keys := _optional_keys(fields, config)):
        return None

    def check(value: Any, validate: Callable[[Any], Any]) -> Any:
        model = validate(value)
        if _has_only_unknown_keys(value, keys) and not model.model_fields_set:
            raise PydanticCustomError(_UNKNOWN_KEYS, _unknown_keys_message(keys))
        return model

    return core_schema.no_info_wrap_validator_function(check, node)
