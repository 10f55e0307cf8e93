"""Running a function in a forked child, and what the children do."""

import contextlib
import multiprocessing
import os

import anyio
import pytest

from hfclient import AsyncClient

HANG = 60
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")


def echo_prompt(request):
    return request.body["messages"][-1]["content"]


@contextlib.contextmanager
def child(work):
    """Forks now. Gives a function that lets the child do `work`, and returns or raises as that does."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def run():
        theirs.recv()
        try:
            theirs.send((work(), None))
        except BaseException as error:
            theirs.send((None, error))

    def finish():
        ours.send("go")
        assert ours.poll(HANG), "the child hangs"
        value, error = ours.recv()
        if error is not None:
            raise error
        return value

    process = context.Process(target=run)
    with ours:
        with theirs:
            process.start()
        try:
            yield finish
        finally:
            process.kill()
            process.join()


def in_child(work):
    with child(work) as finish:
        return finish()


def ask(client, prompt, backend="asyncio"):
    if isinstance(client, AsyncClient):
        return anyio.run(client.chat, prompt, backend=backend).text
    return client.chat(prompt).text


def close(client):
    if isinstance(client, AsyncClient):
        anyio.run(client.aclose)
    else:
        client.close()
