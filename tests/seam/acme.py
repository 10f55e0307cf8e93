"""A whole server, as docs/architecture.md describes one. Acme is made up."""

from hfclient.backends.http.servers.base import Dialect

DIALECT = Dialect(
    name="acme",
    matches=lambda model: model.get("owned_by") == "acme",
    about_route="/about",
    renamed={"repetition_penalty": "rep_pen"},
    unsupported={"min_p": "needs_local"},
    top_k_off=-1,
)
