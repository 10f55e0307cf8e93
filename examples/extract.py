"""Extract a typed object from a text with a local model, and mark where each value is in the text."""

import argparse
import sys

from pydantic import BaseModel

from hfclient import Client, HFClientError, Quoted
from hfclient.cli.marks import mark_source  # how the command line draws spans

SAMPLE = "Hello, this is Mei Lin from Toronto. The desk lamp I ordered arrived with a cracked base."


class Ticket(BaseModel):
    # A quoted value is a passage of the text, so the model cannot invent one.
    person: Quoted[str] | None
    city: Quoted[str] | None
    product: Quoted[str] | None


EXAMPLES = [
    (
        "Tom Baker here, writing from Leeds. My toaster burns everything.",
        Ticket(person="Tom Baker", city="Leeds", product="toaster"),
    ),
    (
        "The coffee grinder you sent to Lyon is broken. Regards, Inès Morel",
        Ticket(person="Inès Morel", city="Lyon", product="coffee grinder"),
    ),
    ("This is Raj Patel. Please call me back.", Ticket(person="Raj Patel", city=None, product=None)),
    (
        "Hi, I am Sara Okafor from Cape Town. The blender I bought leaks.",
        Ticket(person="Sara Okafor", city="Cape Town", product="blender"),
    ),
    (
        "Where is my office chair? I have waited for weeks.",
        Ticket(person=None, city=None, product="office chair"),
    ),
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", nargs="*", help="the text to read (default: a support ticket)")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub id or a folder")
arguments = parser.parse_args()
text = " ".join(arguments.text).strip() or SAMPLE

try:
    with Client(arguments.model, backend="local") as client:
        result = client.chat(text, response_format=Ticket, examples=EXAMPLES, on_limit="close")
except HFClientError as error:
    sys.exit(f"{type(error).__name__}: {error}")

spans = {pointer[1:]: evidence.span for pointer, evidence in result.evidence.items() if evidence.span}
print(f"{mark_source(text, spans)}\n\n{result.parsed!r}")
