"""The shop as it was before it had an agent: its tables, its payments and its sign-in."""

import os
import secrets
from typing import Annotated

from fastapi import Depends, HTTPException
from fastapi.security import HTTPBasic, HTTPBasicCredentials
from sqlalchemy import ForeignKey, create_engine, select, text
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship, sessionmaker

DATABASE_URL = os.environ["DATABASE_URL"]
# A demonstration's accounts, which all have this password.
PASSWORD = os.environ["SHOP_PASSWORD"]
CUSTOMERS = ("customer-1", "customer-2")
SUPERVISORS = ("supervisor-1",)

engine = create_engine(DATABASE_URL, pool_pre_ping=True)
Session = sessionmaker(engine)


class Base(DeclarativeBase):
    pass


class Refund(Base):
    __tablename__ = "refunds"
    # A payment provider would take this as its idempotency key.
    reference: Mapped[str] = mapped_column(primary_key=True)
    order: Mapped[str] = mapped_column(ForeignKey("orders.number"))
    cents: Mapped[int]


class Order(Base):
    __tablename__ = "orders"
    number: Mapped[str] = mapped_column(primary_key=True)
    customer: Mapped[str]
    item: Mapped[str]
    cents: Mapped[int]
    refunds: Mapped[list[Refund]] = relationship()

    def refunded(self, besides: str = "") -> int:
        """In cents, leaving out the refund with that reference."""
        return sum(refund.cents for refund in self.refunds if refund.reference != besides)


def set_up() -> None:
    with Session.begin() as db:
        # The workers start together.
        db.execute(text("SELECT pg_advisory_xact_lock(1)"))
        Base.metadata.create_all(db.connection())
        if not db.scalar(select(Order)):
            db.add(Order(number="17", customer="customer-1", item="kettle", cents=2500))
            db.add(Order(number="18", customer="customer-1", item="espresso machine", cents=24000))
            db.add(Order(number="19", customer="customer-2", item="toaster", cents=4000))


def _signed_in(accounts: tuple[str, ...]) -> object:
    def account(given: Annotated[HTTPBasicCredentials, Depends(HTTPBasic())]) -> str:
        if given.username in accounts and secrets.compare_digest(given.password.encode(), PASSWORD.encode()):
            return given.username
        raise HTTPException(401, "sign in", {"WWW-Authenticate": "Basic"})

    return Depends(account)


Customer = Annotated[str, _signed_in(CUSTOMERS)]
Supervisor = Annotated[str, _signed_in(SUPERVISORS)]
