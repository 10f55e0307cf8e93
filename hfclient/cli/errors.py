"""Every error ends as one line on standard error, and an exit code."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from typing import IO, Any

import click

from hfclient import errors
from hfclient.batch.lines import DiskError
from hfclient.cli.files import naming
from hfclient.cli.terminal import note

FAILED, USAGE, UNAVAILABLE, REFUSED, BAD_ANSWER = 1, 2, 3, 4, 5
INTERRUPTED, PIPE_CLOSED = 130, 141  # as a shell reports SIGINT and SIGPIPE

# The first match counts.
_EXIT_CODES: list[tuple[Any, int]] = [
    (DiskError, FAILED),
    (errors.UsageError, USAGE),
    (errors.OutputError, BAD_ANSWER),
    ((errors.EndpointPaused, errors.EndpointFailed), UNAVAILABLE),
    ((errors.ModelLoading, errors.RateLimited, errors.ServerError), UNAVAILABLE),
    (errors.APIError, REFUSED),
    (errors.HFClientError, UNAVAILABLE),
]
_CONNECTION_CODES = ("disconnected", "tls_failed", "unreachable")
# These codes have a hint for each cause, and only those that name a keyword are replaced.
_KEYWORD_OF = {
    **dict.fromkeys((*_CONNECTION_CODES, "protocol_error"), "base_url"),
    "invalid_endpoint": "base_url",
    "unsupported_quantization": "Use an unquantised copy, or run",  # others name a package to install
    "endpoint_paused": "resume_paused",
    "context_overflow": "max_tokens",
    "unsupported_module": "base_url",
    "wrong_task": "()",
}
# By error code, replacements for the hints that name Python keywords or methods.
HINTS = {
    **dict.fromkeys(_CONNECTION_CODES, "Check --base-url, and that the server is running and not paused."),
    **dict.fromkeys(("interrupted", "invalid_message", "output_invalid"), ""),  # about attributes
    "ambiguous_quote": "Say how the text writes them, as in --locale en_GB.",
    "cannot_close": "Use --local, or drop --on-limit.",
    "cannot_manage": "Use a token that may read Inference Endpoints there, or give the URL as --base-url.",
    "cold_start_timeout": "Raise --cold-start-timeout, or keep one replica running.",
    "constraint_failed": "Servers can fail on a grammar. Try a simpler one, another server, or --local.",
    "context_overflow": "Shorten the prompt, or lower --max-tokens.",
    "deadline": "Raise --deadline, or ask for fewer tokens.",
    "deadline_while_loading": "Raise --deadline, or run `hfclient wait` first.",
    "deadline_while_queued": "Raise --deadline, or the rate limit.",
    "endpoint_paused": "Resume it in its settings, or pass --resume-paused, which starts its billing.",
    "fallback_other_model": "If it is the same model, give --model and --fallback-model the same name.",
    "image_is_url": "Download it, and pass the file.",
    "invalid_endpoint": "Pass a URL as --base-url.",
    "invalid_environment": "Check SSL_CERT_FILE and the *_PROXY variables (SOCKS needs httpx[socks]).",
    "invalid_key": "Check that {key_flag} or HFCLIENT_API_KEY was copied whole and alone.",
    "invalid_token": "Log in again, or pass {key_flag}.",
    "invalid_url": "Give --base-url as in http://localhost:8080.",
    "limit_too_small": "Raise --max-tokens.",
    "management_unreachable": "Give the endpoint's URL as --base-url too.",
    "model_changed": "If these are one model, pass its name as --model.",
    "model_loading": "Try again soon, or run `hfclient wait`.",
    "needs_chat": "Use `hfclient chat`.",
    "needs_endpoint": "Pass --endpoint too.",
    "needs_local": "Use --local.",
    "needs_model": "Name one as --model.",
    "needs_text_generation": "Use `hfclient generate`.",
    "no_chat_template": "Use `hfclient generate`.",
    "no_provider": "Use another model, a dedicated endpoint, or --local.",
    "not_found": "Check the model's name and --base-url.",
    "nothing_to_quote": "Make it optional or, for a date in another language, pass --locale.",
    "old_server": "Upgrade it, or use --local.",
    "output_truncated": "Raise --max-tokens, shorten the prompt, or bound the lengths of strings and lists.",
    "protocol_error": "Check --base-url, and that no proxy or login page stands in the way.",
    "pydantic_v1": "Import from pydantic instead of pydantic.v1, or give --schema a JSON file.",
    "quantize_needs_cpu": "Pass --device cpu, or drop --quantize.",
    "rate_limited": "Send fewer requests at once, or raise --max-retries.",
    "repetition": "Try --on-limit close with --local, or --repetition-penalty, or bound strings and lists.",
    "timeout": "Raise --timeout, or stream a long answer so that each token counts as progress.",
    "unauthorized": "Pass a valid {key_flag}. For Hugging Face's hosts, setting HF_TOKEN also works.",
    "unsupported_constraint": "Use a schema, name another server with --dialect, or use --local.",
    "unsupported_grammar": "Use --schema or --regex, or --local.",
    "unsupported_module": "Use another model, or run this one on a server (--base-url).",
    "unsupported_quantization": "Use an unquantised copy, or run it on a server such as vLLM (--base-url).",
    "wrong_size": "Drop --dimensions: this server or model cannot give that size.",
    "wrong_task": "Use a model or a server that is made for this command. `hfclient embed` makes vectors.",
}


class CommandError(click.ClickException):
    """Ends the command with a message and an exit code. The default code is for bad files and arguments."""

    def __init__(self, message: str, exit_code: int = USAGE) -> None:
        super().__init__(message)
        self.exit_code = exit_code  # type: ignore[misc]  # click reads it from the instance

    def show(self, file: IO[Any] | None = None) -> None:
        note(f"hfclient: {self.message}")


def missing_extra(name: str, package: str) -> CommandError:
    return CommandError(f'{name} needs {package}, of the extra "tables". {errors.install_hint("tables")}')


def hints_for(local: bool, key_flag: str) -> dict[str, str]:
    """A local model's errors about the Hub keep their own hints."""
    kept = ("not_found", "unauthorized", *_CONNECTION_CODES) if local else ()
    return {code: hint.format(key_flag=key_flag) for code, hint in HINTS.items() if code not in kept}


def with_hint(error: errors.HFClientError) -> str:
    """What happened, and the next step in the words of the command that is running."""
    context = click.get_current_context(silent=True)
    hints = context.meta.get("hints", HINTS) if context else HINTS
    code, hint = error.code or "", error.hint or ""
    if hint and _KEYWORD_OF.get(code, "") in hint:
        hint = hints.get(code, hint)
    return f"{errors.summary(error)} {hint}".rstrip()


def format_error(error: BaseException) -> str:
    """The class and the message, on one line."""
    text = with_hint(error) if isinstance(error, errors.HFClientError) else str(error)
    return " ".join(f"{type(error).__name__}: {text}".split()).removesuffix(":")


def exit_code_for(error: BaseException) -> int:
    return next((code for classes, code in _EXIT_CODES if isinstance(error, classes)), FAILED)


@contextlib.contextmanager
def handle_errors() -> Iterator[None]:
    try:
        try:
            yield
        finally:
            with naming("Standard output"):
                sys.stdout.flush()  # a failure to flush at exit could no longer be reported
    except (CommandError, click.exceptions.Exit, click.exceptions.NoArgsIsHelpError):
        raise
    except (KeyboardInterrupt, click.Abort):
        # Ctrl-C can come between creating a coroutine and starting it.
        warnings.filterwarnings("ignore", "coroutine .* was never awaited", RuntimeWarning)
        if sys.stderr.isatty():
            click.echo(err=True)  # end the line on which the terminal echoed ^C
        raise click.exceptions.Exit(INTERRUPTED) from None
    except BrokenPipeError:
        _discard_unflushed()
        raise click.exceptions.Exit(PIPE_CLOSED) from None
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else "hfclient"
        raise CommandError(f"{error.format_message()} See `{path} --help`.") from None
    except Exception as error:
        if os.environ.get("HFCLIENT_DEBUG"):
            raise
        if isinstance(error, errors.HFClientError):
            raise CommandError(format_error(error), exit_code_for(error)) from None
        if isinstance(error, OSError) and error.strerror:
            _discard_unflushed()
            message = f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
            raise CommandError(message, FAILED) from None
        raise CommandError(f"{format_error(error)} (Set HFCLIENT_DEBUG=1 for a traceback.)", FAILED) from None


def _discard_unflushed() -> None:
    """Otherwise Python would flush again at exit, and print a second error."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
