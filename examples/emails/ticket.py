"""The answer's shape in docs/tutorial.md. The shop, its customers and their emails are made up."""

from decimal import Decimal
from typing import Literal

from pydantic import BaseModel

from hfclient import Quoted


class Ticket(BaseModel):
    order: Quoted[str] | None
    refund: Quoted[Decimal] | None
    kind: Literal["damage", "delivery", "refund"]
