"""`transformers serve`."""

from hfclient.backends.http.servers.base import Dialect

DIALECT = Dialect(name="transformers")
