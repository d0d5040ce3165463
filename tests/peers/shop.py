"""A stdio server on the official Python SDK, whose schemas are those that pydantic writes."""

from enum import Enum
from typing import Annotated, Literal

from mcp.server.mcpserver import MCPServer
from pydantic import BaseModel, Field

server = MCPServer("shop")


class Speed(Enum):
    STANDARD = "standard"
    EXPRESS = "express"


class Item(BaseModel):
    name: str
    cents: int = Field(ge=0)
    parts: list["Item"] = []

    def total(self) -> int:
        return self.cents + sum(part.total() for part in self.parts)


class Card(BaseModel):
    kind: Literal["card"]
    number: str


class Voucher(BaseModel):
    kind: Literal["voucher"]
    code: str


class Receipt(BaseModel):
    cents: int
    items: list[Item]
    paid_by: str
    speed: Speed
    note: str | None


@server.tool()
def order(
    items: list[Item],
    payment: Annotated[Card | Voucher, Field(discriminator="kind")],
    speed: Speed = Speed.STANDARD,
    note: str | None = None,
) -> Receipt:
    """Places an order."""
    return Receipt(cents=sum(item.total() for item in items), items=items, paid_by=payment.kind, speed=speed, note=note)


@server.tool()
def refund(cents: int) -> int:
    return -cents


server.run()
