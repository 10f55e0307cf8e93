"""Name the cause of a request that got no response, and the next step.

The hints name no Python keyword that the command line lacks, since it shows them as they are.
"""

import errno
import re
import socket
import ssl
from collections.abc import Callable, Iterator
from typing import NamedTuple

import httpx

from hfclient.backends.http.transport.tracing import RequestTrace
from hfclient.backends.http.urls import Endpoint
from hfclient.errors import ConnectionFailed

CHECK_URL = "Check base_url, and that the server is running and not paused."
_CHECK_PROXY = "Check HTTPS_PROXY, HTTP_PROXY and ALL_PROXY, or list the host in NO_PROXY."
_PROXY_LOGIN = "Check the user name and password in the proxy's URL, with special characters percent-encoded."
_TRY_HTTPS = "If this port speaks TLS, write https:// in its URL."
_USERINFO = re.compile(r"(?<=://)[^/\s]*@")


class FailureCause(NamedTuple):
    """Why a request got no response."""

    code: str
    reason: str
    hint: str


def _tls(reason: str, hint: str) -> FailureCause:
    return FailureCause(code="tls_failed", reason=reason, hint=hint)


def _no_socket(reason: str, hint: str) -> FailureCause:
    return FailureCause(code="out_of_sockets", reason=reason, hint=hint)


# By OpenSSL's own words, which survive in the text of any error that wraps them. The first match counts.
_TLS_CAUSES = {
    "certificate has expired": _tls(
        "its certificate has expired", "Have it renewed, or correct this machine's clock."
    ),
    "certificate is not yet valid": _tls("its certificate is not yet valid", "Check this machine's clock."),
    "(Hostname|IP address) mismatch": _tls(
        "its certificate is for another host name", "Use a name that the certificate lists."
    ),
    "self.signed certificate|unable to get (local )?issuer|unable to verify the first": _tls(
        "its certificate is not signed by a CA that is trusted here",
        "For a private CA, or a proxy that inspects TLS, set SSL_CERT_FILE to a bundle that includes its CA. "
        "Otherwise the server may be leaving out an intermediate certificate.",
    ),
    "CERTIFICATE_VERIFY_FAILED": _tls(
        "its certificate failed verification",
        "Have it reissued, or set SSL_CERT_FILE to the right CA bundle.",
    ),
    "WRONG_VERSION_NUMBER|RECORD_LAYER_FAILURE|PACKET_LENGTH_TOO_LONG": _tls(
        "it did not answer in TLS", "If this port speaks plain HTTP, write http:// in its URL."
    ),
    "ALERT_(CERTIFICATE_REQUIRED|BAD_CERTIFICATE|UNKNOWN_CA|CERTIFICATE_EXPIRED)": _tls(
        "it wants a valid client certificate", "Load one into the SSL context of your own httpx client."
    ),
    "ALERT_(HANDSHAKE_FAILURE|PROTOCOL_VERSION)|UNSUPPORTED_PROTOCOL": _tls(
        "it shares no TLS version or cipher with this machine, or wants a client certificate",
        "Check the server's TLS settings.",
    ),
}
_OS_CAUSES = {
    errno.EMFILE: _no_socket(
        "this process has too many open files", "Raise `ulimit -n`, or make fewer calls at once."
    ),
    errno.ENFILE: _no_socket(
        "this machine has too many open files", "Raise the system's limit, or make fewer calls at once."
    ),
    **dict.fromkeys(
        (errno.EADDRNOTAVAIL, errno.EADDRINUSE),
        _no_socket(
            "this machine has no free local port for that address",
            "Share one client, so that connections are reused, and make fewer calls at once.",
        ),
    ),
}


def connection_error(
    error: Exception, request: httpx.Request, endpoint: Endpoint, redact: Callable[[str], str]
) -> ConnectionFailed:
    chain = list(_chain(error))
    system_errors = [one for one in chain if isinstance(one, OSError) and one.errno]
    # An address in a family that this machine lacks fails with these. The name's other address tells more.
    system_errors.sort(key=lambda one: one.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT))
    root = system_errors[0] if system_errors else error
    said = _USERINFO.sub("", redact(_describe(root)))
    proxy = _proxy_of(request)
    cause = _tls_cause(chain, said) or _system_cause(root) or _peer_cause(error, root, said, request, proxy)
    route = f" through the proxy {proxy}" if proxy else ""
    return ConnectionFailed(
        f"No answer from {endpoint}{route}: {cause.reason}.", code=cause.code, hint=cause.hint
    )


def proxy_login_error(endpoint: Endpoint) -> ConnectionFailed:
    """A 407 comes as a response, where the URL is http:// and so needs no tunnel."""
    return ConnectionFailed(
        f"No answer from {endpoint}: the proxy wants a valid login (407).",
        code="proxy_refused",
        hint=_PROXY_LOGIN,
    )


def _tls_cause(chain: list[BaseException], said: str) -> FailureCause | None:
    text = " ".join(map(str, chain))
    for sign, cause in _TLS_CAUSES.items():
        if re.search(sign, text):
            return cause._replace(reason=f"{cause.reason} ({said})")
    return None


def _system_cause(root: BaseException) -> FailureCause | None:
    if isinstance(root, OSError) and not isinstance(root, ssl.SSLError | socket.gaierror):
        return _OS_CAUSES.get(root.errno or 0)
    return None


def _peer_cause(
    error: Exception, root: BaseException, said: str, request: httpx.Request, proxy: str | None
) -> FailureCause:
    is_connecting = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
    trace = _trace_of(request)
    is_handshake = trace is not None and trace.step.startswith("start_tls.")
    if isinstance(error, httpx.ProxyError):
        if said.startswith("407") or "username/password" in said:  # the second is SOCKS's
            return FailureCause("proxy_refused", f"the proxy wants a valid login ({said})", _PROXY_LOGIN)
        if said.startswith("4") and not said.startswith(("408", "429")):
            hint = "Have the proxy allow this host and port, or list the host in NO_PROXY."
            return FailureCause("proxy_refused", f"the proxy refused a tunnel ({said})", hint)
        hint = "Check that the server is running, and that the proxy can reach it."
        return FailureCause("unreachable", f"the proxy could not reach it ({said})", hint)
    if is_connecting and is_handshake:
        hint = "If this port speaks plain HTTP, write http:// in its URL. A firewall may also be the cause."
        return FailureCause("unreachable", f"the TLS handshake did not finish ({said})", hint)
    if is_connecting and proxy:
        return FailureCause(
            code="proxy_failed", reason=f"the proxy is unreachable ({said})", hint=_CHECK_PROXY
        )
    if isinstance(root, socket.gaierror):
        hint = "Check the host's spelling, and this machine's DNS and network."
        return FailureCause("unreachable", f"its name did not resolve ({said})", hint)
    if is_connecting:
        return FailureCause("unreachable", said, CHECK_URL)
    if request.url.scheme == "http" and trace is not None and trace.peer is not None and not proxy:
        # A TLS server hangs up on a new connection that opens in plain text.
        return FailureCause("disconnected", said, f"Check the server's log. {_TRY_HTTPS}")
    return FailureCause("disconnected", said, "Check the server's log, and that of any proxy in between.")


def _chain(error: BaseException | None, depth: int = 10) -> Iterator[BaseException]:
    """The error, and those that it wraps. httpcore's have theirs as an argument."""
    if error is None or not depth:
        return
    yield error
    if isinstance(error, BaseExceptionGroup):
        inner = error.exceptions
    else:
        wrapped = [argument for argument in error.args if isinstance(argument, BaseException)]
        inner = tuple(wrapped or ([error.__cause__] if error.__cause__ else []))
    for one in inner:
        yield from _chain(one, depth - 1)


def _describe(error: BaseException) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"CERTIFICATE_VERIFY_FAILED: {error.verify_message}".rstrip(".")
    if isinstance(error, ConnectionRefusedError):  # asyncio says only "Connect call failed"
        return "Connection refused"
    return (str(error) or type(error).__name__).rstrip(".")


def _trace_of(request: httpx.Request) -> RequestTrace | None:
    trace = request.extensions.get("trace")
    return trace if isinstance(trace, RequestTrace) else None


def _proxy_of(request: httpx.Request) -> str | None:
    """The host and port that a new connection went to, if they are not the server's."""
    trace, url = _trace_of(request), request.url
    server = url.raw_host.decode(), url.port or {"http": 80, "https": 443}[url.scheme]
    if trace is None or trace.peer is None or trace.peer == server:
        return None
    host, port = trace.peer
    return f"{host}:{port}"
