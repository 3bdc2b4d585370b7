"""Pipelines of Python ops on the Oarlock runtime. docs/pipelines.md is the manual."""

from ._errors import ChannelDataErrcode, CustomException, CustomExceptionCode, ProductErrCode
from ._ops import BatchOp, Op, RequestOp, ResponseOp
from ._service import PipelineServer, WebService, serve

__all__ = [
    "BatchOp",
    "ChannelDataErrcode",
    "CustomException",
    "CustomExceptionCode",
    "Op",
    "PipelineServer",
    "ProductErrCode",
    "RequestOp",
    "ResponseOp",
    "WebService",
    "serve",
]
