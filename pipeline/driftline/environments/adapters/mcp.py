"""The `mcp` environment: the policy calls the tools of a Model Context Protocol server."""

import os
from contextlib import ExitStack, closing
from functools import cached_property, partial
from typing import Annotated, Any, ClassVar, Self

from anyio.from_thread import start_blocking_portal
from pydantic import Field, model_validator

from driftline.core import exact_json, secrets
from driftline.core.errors import BadInputError, one_line, require_extra, suggest
from driftline.core.records import ToolSchema
from driftline.core.sandbox.running import Execution
from driftline.core.spec import RUNTIME
from driftline.environments.adapters.command import Command, command_identity, resolved
from driftline.environments.calling import Toolbox, ToolEnvironment
from driftline.models.endpoint import api_key
from driftline.models.tool_calls import ToolCall

_REFUSALS = (-32600, -32601, -32602)
"""JSON-RPC's codes for a bad request, name or argument: the policy's fault, not the server's."""


class Mcp(ToolEnvironment):
    has_state: ClassVar[bool] = True

    command: Command | None = None
    url: str | None = None
    only: list[str] | None = Field(default=None, min_length=1)
    max_chars: int = Field(default=2000, ge=1)
    variables: Annotated[list[str], RUNTIME] = []
    token_variable: Annotated[str | None, RUNTIME] = None
    max_instances: Annotated[int, RUNTIME] = Field(default=16, ge=1)

    @model_validator(mode="after")
    def _names_one_server(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("give either `command`, which starts a server, or `url`")
        return self

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"command": self.command and command_identity(self.command)}

    def tools(self) -> list[ToolSchema]:
        return self._schemas

    def preload(self) -> None:
        import mcp  # noqa: F401

    def toolbox(self) -> "_Connection":
        return _Connection(self)

    @cached_property
    def _schemas(self) -> list[ToolSchema]:
        require_extra("mcp", "mcp", "The mcp environment")
        try:
            with closing(self.toolbox()) as server:
                found = {tool["function"]["name"]: tool for tool in server.tools()}
        except BadInputError:
            raise
        except Exception as error:
            raise BadInputError(
                f"The MCP server does not list its tools ({one_line(_cause(error))}). Check the "
                "environment's `command` or `url`."
            ) from error
        for name in set(self.only or ()) - found.keys():
            raise BadInputError(f"The MCP server has no tool '{name}'. {suggest(name, found)}")
        if not found:
            raise BadInputError("The MCP server has no tools. Check the environment's server.")
        return [found[name] for name in self.only or found]


class _Connection(Toolbox):
    """One client, and for a `command` a server of its own."""

    def __init__(self, settings: Mcp) -> None:
        from mcp import Client, StdioServerParameters
        from mcp.client.oauth import BearerAuth

        self._max_chars = settings.max_chars
        options: dict[str, Any] = {"read_timeout_seconds": settings.step_timeout + 1}
        server: Any = settings.url
        if settings.command:
            program, *arguments = resolved(settings.command)
            variables = {name: _variable(name) for name in settings.variables}
            server = StdioServerParameters(command=program, args=arguments, env=variables)
        elif settings.token_variable:
            token = api_key(settings.token_variable) or _variable(settings.token_variable)
            options["auth"] = BearerAuth(token)
        with ExitStack() as stack:
            self._loop = stack.enter_context(start_blocking_portal())
            client = self._loop.wrap_async_context_manager(Client(server, **options))
            self._client = stack.enter_context(client)
            self._stack = stack.pop_all()

    def tools(self) -> list[ToolSchema]:
        pages = [self._loop.call(self._client.list_tools)]
        while cursor := pages[-1].next_cursor:
            pages.append(self._loop.call(partial(self._client.list_tools, cursor=cursor)))
        described = (
            {"name": t.name, "description": t.description or "", "parameters": t.input_schema}
            for page in pages
            for t in page.tools
        )
        return [{"type": "function", "function": function} for function in described]

    def run(self, call: ToolCall) -> Execution:
        from mcp import MCPError

        try:
            result = self._loop.call(self._client.call_tool, call.name, call.arguments)
        except MCPError as error:
            if error.code not in _REFUSALS:
                raise
            return Execution("error", secrets.hidden(error.message)[: self._max_chars])
        blocks = [getattr(block, "text", f"[{block.type} left out]") for block in result.content]
        if not blocks and result.structured_content is not None:
            blocks = [exact_json.dumps(result.structured_content)]
        text = secrets.hidden("\n".join(blocks))
        shown = text[: self._max_chars] + "\n[output cut]" * (len(text) > self._max_chars)
        return Execution("error" if result.is_error else "ok", shown)

    def close(self) -> None:
        self._stack.close()


def _variable(name: str) -> str:
    if name not in os.environ:
        raise BadInputError(f"The MCP server needs the variable {name}, which is not set.")
    secrets.remember({name: os.environ[name]})  # the server may quote it in an error
    return os.environ[name]


def _cause(error: BaseException) -> BaseException:
    return _cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
