"""Running a program's handler for a request, and answering whatever it does."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import logging
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from . import _context
from ._call import Call
from ._errors import AppError, Error
from ._native import Request

if TYPE_CHECKING:
    from ._engine import Engine

Handler: TypeAlias = Callable[[Call, Any], Any]

_log = logging.getLogger("petasos")


def is_async(handler: Handler) -> bool:
    """Whether calling it gives a coroutine."""
    return any(map(inspect.iscoroutinefunction, [handler, type(handler).__call__]))


def for_workers(engine: Engine, name: str, handler: Handler) -> Callable[[Request], None]:
    """What a worker calls with each request."""

    def serve(request: Request) -> None:
        try:
            request.reply(handler(Call(request, engine), request.take_args()))
        except BaseException as error:
            _fail(request, name, error)

    return serve


def for_loop(
    engine: Engine, name: str, handler: Handler
) -> Callable[[Request], asyncio.Task[None]]:
    """What the event loop calls with each request."""
    context = contextvars.copy_context()

    async def serve(request: Request) -> None:
        try:
            request.check()
            with _context.serving(request):
                reply = await handler(Call(request, engine), request.take_args())
            request.reply(reply)
        except Exception as error:
            _fail(request, name, error)
        except BaseException as error:
            request.crash(_summary(error))
            raise

    return lambda request: asyncio.create_task(serve(request), name=name, context=context.copy())


def _fail(request: Request, name: str, error: BaseException) -> None:
    if isinstance(error, AppError):
        try:
            request.reply_error(error.value)
        except Exception as unencodable:
            _fail(request, name, unencodable)
    elif isinstance(error, Error):
        request.refuse(error)
    else:
        _log.error('the handler of "%s" raised an exception', name, exc_info=error)
        request.crash(_summary(error))


def _summary(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()
