"""The codes of a reply's `err_no`, and how an op chooses one."""

from __future__ import annotations

import enum


class CustomExceptionCode(enum.Enum):
    OK = 0
    PRODUCT_ERROR = 50
    NOT_IMPLEMENTED = 3000
    CLOSED_ERROR = 3001
    NO_SERVICE = 3002
    INIT_ERROR = 3003
    CONF_ERROR = 4000
    INPUT_PARAMS_ERROR = 5000
    TIMEOUT = 6000
    TYPE_ERROR = 7000
    RPC_PACKAGE_ERROR = 8000
    CLIENT_ERROR = 9000
    UNKNOW = 10000


ChannelDataErrcode = CustomExceptionCode


class ProductErrCode(enum.Enum):
    """A base for codes of your own."""


class CustomException(Exception):
    """Fails one request with this code. As in Paddle, the message goes to the log, unless it is for the client."""

    def __init__(self, exceptionCode: enum.Enum | int, errorMsg: str, isSendToUser: bool = False) -> None:
        super().__init__(errorMsg)
        self.code = int(getattr(exceptionCode, "value", exceptionCode))  # type: ignore[arg-type]
        self.is_for_client = isSendToUser


class Refusal(CustomException):
    """One of our own, whose message is for the client."""

    def __init__(self, code: enum.Enum | int, message: str) -> None:
        super().__init__(code, message, True)


def check(code: enum.Enum | int | None, message: object) -> None:
    """Raises for the code that an op's method returned, unless that is None or 0."""
    if code is not None and getattr(code, "value", code) != 0:
        raise Refusal(code, str(message))
