"""Read a callable as a tool: its name, its docstring, and a type for the keyword arguments that it takes."""

import functools
import inspect
from collections.abc import Callable, Iterator
from inspect import Parameter, Signature
from types import MethodType, SimpleNamespace
from typing import Annotated, Any, NotRequired, Unpack, get_args, get_origin, get_type_hints

import pydantic
import typing_extensions
from pydantic.fields import FieldInfo

from hfclient.structured.docstrings import Docstring, parse_docstring
from hfclient.structured.schema.adapter import adapter_for
from hfclient.structured.schema.from_type import annotated_description

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


def name_of(function: Any) -> Any:
    if hasattr(function, "__name__"):
        return function.__name__
    return name_of(function.func) if isinstance(function, functools.partial) else type(function).__name__


def docstring_of(function: Any) -> Docstring:
    if isinstance(function, functools.partial) and not vars(function).get("__doc__"):
        return docstring_of(function.func)
    if not _is_callable_object(function) or "__doc__" in getattr(function, "__dict__", ()):
        return parse_docstring(inspect.getdoc(function))
    # A callable object may be described by its class, by its `__call__`, or by both.
    kind = type(function)
    is_generated = (kind.__doc__ or "").startswith(f"{kind.__name__}(")  # as a dataclass's is
    outer, inner = (
        parse_docstring(None if is_generated else kind.__doc__),
        parse_docstring(kind.__call__.__doc__),
    )
    return Docstring(f"{outer.prose}\n\n{inner.prose}".strip(), outer.parameters | inner.parameters)


def arguments_type(function: Callable[..., Any], name: str, descriptions: dict[str, str]) -> Any:
    """The type of the dicts that can be passed as `function(**value)`. Raises if there is none."""
    parameters, source = _parameters(function)
    if _is_callable_object(function) and parameters and all(one.kind in _VARIADIC for one in parameters):
        # The tools of agent frameworks are like this, and keep their schema elsewhere.
        raise TypeError("it takes only *args and **kwargs, which say nothing of its parameters")
    fields = {}
    for parameter in parameters:
        if parameter.kind is Parameter.POSITIONAL_ONLY:
            raise TypeError(f"{parameter.name} cannot be passed by name")
        if parameter.kind in _VARIADIC:
            continue
        if parameter.name == "self" and parameter.annotation is Parameter.empty and _is_in_class(source):
            raise TypeError("it is a method without its instance")
        fields[parameter.name] = _field(parameter, source, descriptions.get(parameter.name))
    kind = typing_extensions.TypedDict(name, fields)  # type: ignore[misc]
    # The model sees a parameter's alias, if it has one, and may use either.
    return adapter_for(kind, pydantic.ConfigDict(extra="forbid", validate_by_name=True))


def released_arguments_type(function: Callable[..., Any]) -> Any:
    """The arguments as hfclient 0.1.0 read them, for the digests in checkpoints."""
    fields: dict[str, Any] = {}
    for number, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind not in _VARIADIC:
            hint = _resolve(function.__annotations__.get(parameter.name, Parameter.empty), function)
            default = ... if parameter.default is Parameter.empty else parameter.default
            fields[f"field_{number}"] = Annotated[hint, pydantic.Field(alias=parameter.name)], default
    return pydantic.create_model("Arguments", **fields)


def _parameters(function: Any) -> tuple[list[Parameter], Any]:
    """What a caller may pass, and the function in whose module the annotations were written.

    `inspect.signature` trusts `__wrapped__`, though a wrapper may take fewer parameters than what it wraps.
    """
    if isinstance(function, functools.partial):
        return _bind(*_parameters(function.func), len(function.args), function.keywords)
    if isinstance(function, MethodType):
        return _bind(*_parameters(function.__func__), 1, {})
    wrapped, declared = getattr(function, "__wrapped__", None), getattr(function, "__signature__", None)
    if isinstance(declared, Signature) and declared is not getattr(wrapped, "__signature__", None):
        return list(_unpacked(declared, function)), function
    if _is_callable_object(function):
        return _parameters(function.__call__)
    if wrapped is not None and not inspect.isfunction(function):  # such as `functools.cache`'s
        return _parameters(wrapped)
    own = list(_unpacked(inspect.signature(function, follow_wrapped=False), function))
    kinds = {parameter.kind for parameter in own}
    is_dispatcher = hasattr(function, "dispatch") and hasattr(function, "registry")  # `singledispatch`
    if wrapped is not None and (is_dispatcher or kinds == {Parameter.VAR_POSITIONAL}):
        raise TypeError("its decorator does not let arguments be passed by name")
    if wrapped is None or Parameter.VAR_KEYWORD not in kinds:
        return own, function
    inner, source = _parameters(wrapped)
    return _merge(own, inner), source


def _merge(own: list[Parameter], inner: list[Parameter]) -> list[Parameter]:
    """The parameters of a wrapper that passes on its `**kwargs`."""
    merged = {parameter.name: parameter for parameter in inner}
    for position, parameter in enumerate(own):
        if parameter.kind in _VARIADIC or parameter.name in merged:
            continue
        if position == 0 and inner and inner[0].name in ("self", "cls"):  # the instance, under another name
            continue
        if parameter.kind is not Parameter.KEYWORD_ONLY and parameter.default is Parameter.empty:
            raise TypeError(f"its decorator needs {parameter.name}, which is not one of its parameters")
        if parameter.default is Parameter.empty:
            merged[parameter.name] = parameter
    return list(merged.values())


def _bind(
    parameters: list[Parameter], source: Any, positional: int, keywords: dict[str, Any]
) -> tuple[list[Parameter], Any]:
    """Leave out what is already given. A `partial` would let the model replace its keywords."""
    kinds = {parameter.kind for parameter in parameters}
    by_position = [one for one in parameters if one.kind <= Parameter.POSITIONAL_OR_KEYWORD]
    if positional > len(by_position) and Parameter.VAR_POSITIONAL not in kinds:
        raise TypeError("it is given more positional arguments than it takes")
    taken = {parameter.name for parameter in by_position[:positional]}
    free = [parameter for parameter in parameters if parameter.name not in taken]
    for name in keywords.keys() - {parameter.name for parameter in free if parameter.kind in _NAMED}:
        if name in taken or Parameter.VAR_KEYWORD not in kinds:
            raise TypeError(f"it is given {name}, which it does not take")
    return [one for one in free if one.name not in keywords or one.kind not in _NAMED], source


def _unpacked(signature: Signature, function: Any) -> Iterator[Parameter]:
    """The parameters, with the keys of `**kwargs: Unpack[Options]` spelt out."""
    for parameter in signature.parameters.values():
        hint = parameter.annotation
        if isinstance(hint, str) and "Unpack[" in hint:
            hint = _resolve(hint, function)
        if parameter.kind is Parameter.VAR_KEYWORD and get_origin(hint) in (Unpack, typing_extensions.Unpack):
            (options,) = get_args(hint)
            for name, kind in get_type_hints(options, include_extras=True).items():
                if name in options.__optional_keys__:
                    kind = _not_required(kind)
                yield Parameter(name, Parameter.KEYWORD_ONLY, annotation=kind)
        yield parameter


def _not_required(kind: Any) -> Any:
    """Under postponed annotations a `TypedDict` cannot see `Required`, and so lists the key as optional."""
    return kind if get_origin(kind) in (typing_extensions.Required, NotRequired) else NotRequired[kind]


def _field(parameter: Parameter, source: Any, description: str | None) -> Any:
    hint = _resolve(parameter.annotation, source)
    if description and not annotated_description(hint):
        hint = Annotated[hint, description]
    if isinstance(parameter.default, FieldInfo):
        return Annotated[hint, parameter.default]
    if parameter.default is not Parameter.empty:
        return Annotated[hint, pydantic.Field(default=parameter.default)]
    return hint


def _resolve(annotation: Any, source: Any) -> Any:
    """One at a time, since the others may name types that are imported only for type checking."""
    if annotation is Parameter.empty:
        return Any
    source = inspect.unwrap(source.__init__ if isinstance(source, type) else source)  # type: ignore[misc]
    holder = SimpleNamespace(__annotations__={"hint": annotation})
    return get_type_hints(holder, getattr(source, "__globals__", {}), include_extras=True)["hint"]


def _is_callable_object(function: Any) -> bool:
    """Whether it is an instance of a class with `__call__`, other than a wrapper of a function."""
    is_wrapper = isinstance(function, functools.partial) or hasattr(function, "__wrapped__")
    return not (is_wrapper or isinstance(function, type) or inspect.isroutine(function))


def _is_in_class(function: Any) -> bool:
    return getattr(function, "__qualname__", "").rpartition(".")[0].rpartition(".")[2] not in ("", "<locals>")
