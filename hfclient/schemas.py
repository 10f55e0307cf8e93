"""What a backend will make of a schema, found out without a model."""

from dataclasses import dataclass

from hfclient.errors import UsageError
from hfclient.structured.formats import resolve_format
from hfclient.types.constraints import JsonSchema
from hfclient.types.request import Request


@dataclass(frozen=True)
class SchemaReport:
    """What `check_schema` found."""

    unenforced: list[str]
    """The keywords that generation cannot enforce, and that only validation will check."""


def check_schema(schema: object, *, dialect: str | None = None) -> SchemaReport:
    """Report on a type or a JSON schema, for a kind of server or, by default, for the local engine.

    Raises `UsageError` for a schema that a call would refuse.
    """
    from hfclient.backends.http import servers  # only now, to keep `import hfclient` quick
    from hfclient.backends.http.servers.base import DetectedServer

    form = resolve_format(schema)
    if form is None or not isinstance(form.constraint, JsonSchema):
        raise UsageError(f"check_schema takes a type or a JSON Schema dict, not {schema!r:.100}.")
    chosen = servers.choose(dialect, host="")
    if chosen is None:
        from hfclient.structured.grammar.compiler import compile_schema

        return SchemaReport(compile_schema(form.constraint.schema).unenforced)
    request = Request("chat", [{"role": "user", "content": ""}], constraint=form.constraint)
    return SchemaReport(DetectedServer(chosen, "").encode(request).unenforced)
