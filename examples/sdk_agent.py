"""An agent on OpenAI's Agents SDK, which streams its replies."""

import asyncio
import json
import sys
from typing import Any

from agents import Agent, RunConfig, Runner, function_tool, set_default_openai_api
from openai import OpenAI


@function_tool
def add(a: int, b: int) -> int:
    """Gives a + b."""
    return a + b


@function_tool
def subtract(a: int, b: int) -> int:
    """Gives a - b."""
    return a - b


async def solve(task: dict[str, Any]) -> bool:
    agent = Agent(name="solver", model="policy", tools=[add, subtract])
    settings = RunConfig(tool_not_found_behavior="return_error_to_model")
    run = Runner.run_streamed(agent, task["prompt"], run_config=settings)
    async for _ in run.stream_events():
        pass
    return task["answer"] in str(run.final_output).replace(",", "")


set_default_openai_api("chat_completions")
is_right = asyncio.run(solve(json.load(sys.stdin)))
OpenAI().post("/reward", body={"reward": float(is_right)}, cast_to=object)
