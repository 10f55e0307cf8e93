"""Make a grammar of a JSON schema, for the local engine.

llguidance's own compiler refuses a sixth of real schemas, and cannot say what it gave up when it is lenient.
Here combinators are worked out first, as sets of values (`options`, `meet`, `subtract`), and what remains is
written in Lark (`grammar`). Whatever is loosened on the way is reported, and left to validation.
"""

from typing import NamedTuple

from hfclient.errors import UsageError
from hfclient.structured.grammar.compiler.grammar import Grammar
from hfclient.structured.grammar.compiler.options import Options, TooCostly
from hfclient.structured.grammar.compiler.strings import is_void
from hfclient.structured.schema.document import Document
from hfclient.structured.schema.traversal import Schema


class SchemaGrammar(NamedTuple):
    lark: str
    unenforced: list[str]


def compile_schema(schema: Schema, *, close_objects: bool = True) -> SchemaGrammar:
    """With `close_objects`, an object that lists its keys and is silent about others gets no others."""
    document = Document(schema)

    def attempt(negates: bool) -> SchemaGrammar:
        options = Options(document, is_void, negates=negates)
        grammar = Grammar(options, options.name(schema), close_objects=close_objects)
        return SchemaGrammar(grammar.source, sorted(grammar.unenforced))

    try:
        try:
            return attempt(negates=True)
        except (TooCostly, RecursionError):
            return attempt(negates=False)
    except TooCostly as error:
        raise UsageError(str(error)) from None
    except RecursionError:
        raise UsageError("The schema's $refs and combinators are chained too deeply. Flatten it.") from None
