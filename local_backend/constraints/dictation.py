"""Take a constraint through a given text, with no model."""

from local_backend.constraints.base import ForcedTokens, StepDeferred, TokenConstraint
from local_backend.tokenizer.markers import MarkerTable

_LONGEST_TOKEN = 64  # bytes


def dictate(constraint: TokenConstraint, markers: MarkerTable, text: str) -> list[int]:
    """Tokens for `text`, each the longest that the constraint allows. Empty if it refuses the text."""
    pieces = list(markers.vocabulary.token_bytes)
    for token, symbol in markers.symbols.items():
        pieces[token] = symbol.encode(errors="surrogatepass")
    ids = {piece: token for token, piece in enumerate(pieces)}
    rest, tokens = text.encode(errors="surrogatepass"), list[int]()
    while rest:
        try:
            step = constraint.next_step()
            allowed = None if step is None or isinstance(step, ForcedTokens) else step.allowed
        except StepDeferred as deferred:
            deferred.compute()
            continue
        if step is None:
            return []
        if isinstance(step, ForcedTokens):
            taken = step.tokens
        else:
            starts = (ids.get(rest[:length]) for length in range(_LONGEST_TOKEN, 0, -1))
            taken = [one for one in starts if one is not None and (allowed is None or allowed[one])][:1]
        written = b"".join(pieces[token] for token in taken)
        if not written or not rest.startswith(written):
            return []
        for token in taken:
            constraint.accept_token(token)
        rest, tokens = rest.removeprefix(written), tokens + taken
    return tokens
