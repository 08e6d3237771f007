"""The policy as an OpenAI-compatible server on loopback. Each attempt at an episode has a key of its own."""

import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from aiohttp import web

from easyr1.agents.conversation import Conversation
from easyr1.agents.protocol import Refused, events

_MOST_BODY_BYTES = 2**30  # a long chat of screenshots
_BACKLOG = 4096  # a step's episodes all connect at once


class Endpoint:
    def __init__(self) -> None:
        self._socket = socket.create_server(("127.0.0.1", 0), backlog=_BACKLOG)
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}/v1"
        self._conversations: dict[str, Conversation] = {}
        application = web.Application(client_max_size=_MOST_BODY_BYTES)
        application.add_routes([web.post("/v1/chat/completions", self._complete), web.get("/v1/models", self._models)])
        self._server = web.AppRunner(application, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)

    async def start(self) -> None:
        await self._server.setup()
        await web.SockSite(self._server, self._socket, backlog=_BACKLOG).start()

    async def stop(self) -> None:
        await self._server.cleanup()

    @contextmanager
    def key_for(self, conversation: Conversation) -> Iterator[str]:
        key = secrets.token_urlsafe(24)
        self._conversations[key] = conversation
        try:
            yield key
        finally:
            del self._conversations[key]

    def _caller(self, request: web.Request) -> Conversation | None:
        return self._conversations.get(request.headers.get("Authorization", "").removeprefix("Bearer "))

    async def _models(self, request: web.Request) -> web.Response:
        if self._caller(request) is None:
            return _unknown_key()
        model = {"id": "policy", "object": "model", "created": 0, "owned_by": "easyr1"}
        return web.json_response({"object": "list", "data": [model]})

    async def _complete(self, request: web.Request) -> web.Response:
        if (conversation := self._caller(request)) is None:
            return _unknown_key()
        try:
            body = await request.json()
        except ValueError:
            return _error(400, "The body is not JSON.", "invalid_request")
        try:
            whole = await conversation.answer(body)
        except Refused as refusal:
            return _error(400, str(refusal), refusal.code)
        if body.get("stream"):
            return web.Response(text="".join(events(body, whole)), content_type="text/event-stream")
        return web.json_response(whole)


def _unknown_key() -> web.Response:
    return _error(401, "This key belongs to no running episode. Use the client's own `api_key`.", "invalid_api_key")


def _error(status: int, message: str, code: str) -> web.Response:
    return web.json_response(
        {"error": {"message": message, "type": "invalid_request_error", "code": code}}, status=status
    )
