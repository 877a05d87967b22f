"""A tokenizer with its chat template: the only place where a dialogue is tokenised."""

import json
import re
import uuid
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from jinja2 import TemplateError

from driftline import exact_json
from driftline.errors import BadInputError, one_line
from driftline.logs import as_message
from driftline.models.policy import Policy, PolicySpec
from driftline.models.tool_rendering import ToolRendering
from driftline.records import Message, ToolSchema

OPEN_THOUGHT = re.compile(r"<think>\s*\Z")
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_EXCHANGE = (Message(role="user", content="?"), Message(role="assistant", content="REPLY"))
NO_LIMIT = 2**31 - 1


class Chat:
    """A tokenizer and its chat template, with the ids that end a turn."""

    def __init__(
        self,
        tokenizer: Any,
        spec: PolicySpec,
        context_limit: int = NO_LIMIT,
        eos_ids: Collection[int] = (),
    ) -> None:
        if spec.chat_template:
            tokenizer.chat_template = spec.chat_template
        if not tokenizer.chat_template:
            raise BadInputError(
                f"{spec.model} has no chat template. Use an instruction-tuned "
                "model, or set policy.chat_template to a Jinja file."
            )
        self.tokenizer = tokenizer
        self.context_limit = context_limit
        # Some templates insert today's date, which would change the prompt at midnight.
        template = _TODAY.sub(
            lambda call: repr(spec.template_date.strftime(call[2])), tokenizer.get_chat_template()
        )
        self._arguments = {**spec.template_args, "chat_template": template}
        added = tokenizer.added_tokens_decoder.items()
        self._control_ids: dict[str, int] = {t.content: i for i, t in added if t.special}
        longest_first = sorted(self._control_ids, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._mark = uuid.uuid4().hex
        self._disguised = re.compile(rf"{self._mark}(\d+);")
        self._tool_renderings: dict[str, ToolRendering] = {}
        closing = self._end_of_turn_id()
        self.end_of_turn: int = tokenizer.eos_token_id if closing is None else closing
        stops = {*eos_ids, tokenizer.eos_token_id, closing}
        self.stop_ids: tuple[int, ...] = tuple(sorted(i for i in stops if i is not None))

    @classmethod
    def load(cls, policy: Policy) -> "Chat":
        """Reads the tokenizer and the configs, but no weights."""
        from transformers import AutoConfig, AutoTokenizer, GenerationConfig

        config = policy.load(AutoConfig).get_text_config()
        positions = getattr(config, "max_position_embeddings", None) or NO_LIMIT
        if (policy.spec.max_context or 0) > positions:
            raise BadInputError(
                f"max_context is {policy.spec.max_context}, but {policy.spec.model} has "
                f"only {positions} positions. Lower it or leave it out."
            )
        eos = getattr(config, "eos_token_id", None)
        with suppress(BadInputError):  # a model need not have a generation config
            eos = policy.load(GenerationConfig).eos_token_id
        eos_ids = [eos] if isinstance(eos, int) else eos or []
        limit = policy.spec.max_context or positions
        return cls(policy.load(AutoTokenizer), policy.spec, limit, eos_ids)

    @cached_property
    def plain_reply_start(self) -> str:
        """What a model writes before a reply that has no reasoning, such as an empty thought."""
        prompt = self._apply_template(_EXCHANGE[:1])
        before = self._apply_template(_EXCHANGE, add_generation_prompt=False).rpartition("REPLY")[0]
        if before.startswith(prompt) and not OPEN_THOUGHT.search(before):
            return before.removeprefix(prompt)
        return "</think>\n\n" if OPEN_THOUGHT.search(prompt) else ""

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def disguise(self, text: str, except_ids: Collection[int] = ()) -> str:
        """Hides text that spells a control token, so that `encode` keeps it as plain text."""

        def hide(match: re.Match[str]) -> str:
            token_id = self._control_ids[match[0]]
            return match[0] if token_id in except_ids else f"{self._mark}{token_id};"

        return self._control.sub(hide, text)

    def render(self, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()) -> str:
        """The text that the next reply follows."""
        if tools or any(message["role"] == "tool" for message in messages):
            return self.tool_rendering(tools).render(self._apply_template, messages)
        return self._apply_template(messages)

    def render_finished(self, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()) -> str:
        """The text of a dialogue that no reply follows."""
        template = partial(self._apply_template, add_generation_prompt=False)
        plain = [Message(role=m["role"], content=self.disguise(m["content"])) for m in messages]
        return self.tool_rendering(tools).render(template, plain)

    def require_rendered(self, roles: Sequence[str], tools: Sequence[ToolSchema] = ()) -> None:
        """A template can drop a message without a word, and the policy would never see it."""
        probe = [
            as_message({"role": role, "content": f"probe-{i}-text"}) for i, role in enumerate(roles)
        ]
        rendered = self.render(probe, tools)
        for message in probe:
            if message["content"] not in rendered:
                raise BadInputError(
                    f"The chat template leaves out a {message['role']} message. Set "
                    "policy.chat_template to one that renders it."
                )

    def write_calls(self, calls: Sequence[dict[str, Any]], tools: Sequence[ToolSchema]) -> str:
        """In the template's own form where it has one. Control tokens in the result are its own."""
        plain = exact_json.loads(self.disguise(exact_json.dumps(calls)))
        return self.tool_rendering(tools).write_calls(self._apply_template, plain)

    def tool_rendering(self, tools: Sequence[ToolSchema]) -> ToolRendering:
        text = json.dumps(tools, ensure_ascii=False)
        if text not in self._tool_renderings:
            plain = json.loads(self.disguise(text))
            self._tool_renderings[text] = ToolRendering.probe(self._apply_template, plain)
        return self._tool_renderings[text]

    def encode(self, rendered: str) -> list[int]:
        """Ids of rendered text. The template has written any BOS, so none is added."""
        if self._mark not in rendered:
            return self._tokenize(rendered)
        ids: list[int] = []
        for piece in filter(None, self._control.split(rendered)):
            if piece in self._control_ids:
                ids.append(self._control_ids[piece])
            else:
                text = self._disguised.sub(lambda match: self.decode([int(match[1])]), piece)
                ids += self._tokenize(text, split_special_tokens=True)
        return ids

    def encode_continuation(self, rendered: str) -> list[int]:
        """Like `encode`, without the space that SentencePiece puts at the start of a text."""
        if self._control.match(rendered) or not self._control_ids:
            return self.encode(rendered)
        return self.encode(next(iter(self._control_ids)) + rendered)[1:]

    def _apply_template(
        self,
        messages: Sequence[Message],
        tools: Sequence[ToolSchema] = (),
        add_generation_prompt: bool = True,
    ) -> str:
        options = {"tokenize": False, "add_generation_prompt": add_generation_prompt}
        listed = {"tools": list(tools)} if tools else {}
        try:
            text = self.tokenizer.apply_chat_template(
                list(messages), **options, **self._arguments | listed
            )
        except TemplateError as error:
            if len(joined := _with_users_joined(messages)) < len(messages):
                return self._apply_template(joined, tools, add_generation_prompt)
            roles = ", ".join(message["role"] for message in messages[:20])
            raise BadInputError(
                f"The chat template refuses a dialogue with the roles {roles} ({one_line(error)}). "
                "If the model takes no system message, move that text into the prompt. Otherwise "
                "set policy.chat_template."
            ) from error
        return str(text)

    def _tokenize(self, text: str, split_special_tokens: bool = False) -> list[int]:
        options = {"add_special_tokens": False, "split_special_tokens": split_special_tokens}
        return list(self.tokenizer(text, verbose=False, **options)["input_ids"])

    def _end_of_turn_id(self) -> int | None:
        """The control token that closes a reply, which some configs forget to list."""
        closing = self._apply_template(_EXCHANGE, add_generation_prompt=False).rpartition("REPLY")[
            2
        ]
        match = self._control.match(closing.lstrip())
        return self._control_ids[match[0]] if match else None


def _with_users_joined(messages: Sequence[Message]) -> list[Message]:
    """For templates that insist that the two sides alternate."""
    result: list[Message] = []
    for message in messages:
        if result and result[-1]["role"] == message["role"] == "user":
            message = Message(
                role="user", content=f"{result.pop()['content']}\n\n{message['content']}"
            )
        result.append(message)
    return result
