"""Sampling as scripts usually do it: all dialogues take a turn, and then all are answered."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from driftline.core.concurrency import in_threads
from driftline.core.records import Task, Turn
from driftline.environments import Response
from driftline.models.chat import Chat
from driftline.models.conversation import Conversation
from driftline.rollouts.dialogue import RolloutSpec, open_conversation


@dataclass
class Dialogue:
    task: Task
    sample: int
    conversation: Conversation
    turns: list[Turn] = field(default_factory=list)
    solved: bool = False


Generate = Callable[[list[Dialogue]], list[list[int]]]


def play_by_turn(
    generate: Generate, chat: Chat, spec: RolloutSpec, tasks: Sequence[Task]
) -> list[Dialogue]:
    environment = spec.environment
    dialogues = [
        Dialogue(task, sample, open_conversation(chat, environment, task))
        for task in tasks
        for sample in range(spec.per_task)
    ]

    def answer(dialogue: Dialogue) -> Response:
        return environment.respond(dialogue.task, dialogue.turns)

    going = dialogues
    for number in range(1, environment.max_turns + 1):
        for dialogue, ids in zip(going, generate(going), strict=True):
            text = dialogue.conversation.add_reply(ids)
            ending: Any = "stop" if ids[-1] in chat.stop_ids else "max_tokens"
            dialogue.turns.append(Turn(number, text, ids, [], ending, 0, [], 0))
        answered = list(zip(going, in_threads(len(going), answer, going), strict=True))
        for dialogue, response in answered:
            dialogue.solved = response.end_reason == "solved"
            if response.feedback and number < environment.max_turns:
                dialogue.conversation.add_feedback(response.feedback)
        if not (going := [dialogue for dialogue, response in answered if response.feedback]):
            break
    return dialogues


def generating(model: Any, chat: Chat, spec: RolloutSpec, batch: int) -> Generate:
    """transformers' `generate`, on batches of similar lengths."""
    drawing = {"do_sample": True, "temperature": spec.temperature, "top_k": 0, "top_p": 1.0}
    options = {"max_new_tokens": spec.max_tokens, "eos_token_id": list(chat.stop_ids)}
    options |= drawing if spec.temperature else {"do_sample": False}

    def generate(dialogues: list[Dialogue]) -> list[list[int]]:
        contexts = [dialogue.conversation.context for dialogue in dialogues]
        order = sorted(range(len(contexts)), key=lambda i: len(contexts[i]))
        replies: dict[int, list[int]] = {}
        for rows in (order[start : start + batch] for start in range(0, len(order), batch)):
            given = {"input_ids": [contexts[i] for i in rows]}
            inputs = chat.tokenizer.pad(given, padding_side="left", return_tensors="pt")
            with torch.inference_mode():
                output = model.generate(**inputs, **options, pad_token_id=chat.stop_ids[0])
            for row, ids in zip(rows, output[:, inputs["input_ids"].shape[1] :], strict=True):
                replies[row] = _up_to_a_stop(ids.tolist(), chat)
        return [replies[row] for row in range(len(contexts))]

    return generate


def _up_to_a_stop(ids: list[int], chat: Chat) -> list[int]:
    return ids[: next((n for n, i in enumerate(ids, start=1) if i in chat.stop_ids), len(ids))]
