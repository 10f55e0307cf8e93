"""The server's settings. The command line reads its defaults here, so this imports nothing slow."""

from dataclasses import dataclass, field

MIB = 1024 * 1024


@dataclass(frozen=True, kw_only=True)
class Config:
    """Where the server listens, whom it admits, and its limits."""

    host: str = "127.0.0.1"
    port: int = 8080
    """0 picks a free one."""
    key: str | None = field(default=None, repr=False)
    """What clients must send. It is never the upstream's."""
    no_auth: bool = False
    """Permission to listen beyond loopback without a key."""
    allowed_hosts: tuple[str, ...] = ()
    max_requests: int = 128
    max_body: int = 4 * MIB
    picture_room: int = 60 * MIB
    """How much of a chat's data URLs does not count towards `max_body`."""
    drain_timeout: float = 30.0
    stall_timeout: float = 60.0
    """How long a client may take to send its body, or leave an answer unread, before it is dropped."""
    is_embedded: bool = False
    """For `hfclient.serve`. The model is left alone until it is asked, and callers see errors in full."""
