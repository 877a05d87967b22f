"""A tokenizer with its chat template: the only place where a dialogue is tokenised."""

import ast
import re
from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import zip_longest
from typing import Any

import jinja2

from driftline.core.errors import BadInputError, one_line
from driftline.core.logs import LogMessage
from driftline.core.records import ToolSchema
from driftline.models.dialects import probes
from driftline.models.dialects.control_tokens import ControlTokens
from driftline.models.dialects.dialect import Dialect
from driftline.models.dialects.reading import ParsedReply
from driftline.models.policy import Policy, PolicySpec

_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
NO_LIMIT = 2**31 - 1


def context_limit_of(policy: Policy, config: Any) -> int:
    """The most tokens in a dialogue. `config` is that of the policy's language model."""
    positions = getattr(config, "max_position_embeddings", None) or NO_LIMIT
    if (policy.spec.max_context or 0) > positions:
        raise BadInputError(
            f"max_context is {policy.spec.max_context}, but {policy.spec.model} has "
            f"only {positions} positions. Lower it or leave it out."
        )
    return policy.spec.max_context or positions


class Chat:
    """A tokenizer and its chat template, with their dialect and the ids that end a turn."""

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
        # A tokenizer may have a second template, for dialogues with tools.
        sources = [tokenizer.get_chat_template(tools=tools) for tools in (None, [probes.TOOL])]
        self.has_date = any(map(_TODAY.search, sources))
        # Some templates insert today's date, which would change the prompt at midnight.
        self._source, self._source_for_tools = (
            _TODAY.sub(lambda call: repr(spec.template_date.strftime(call[2])), source)
            for source in sources
        )
        self._arguments = spec.template_args
        self.tokens = ControlTokens(tokenizer, "".join(sources))
        self._listed_stop_ids = {*eos_ids, tokenizer.eos_token_id} - {None}
        added = tokenizer.added_tokens_decoder
        listed = {added[i].content: i for i in self._listed_stop_ids if i in added}
        self._ids: dict[str, int] = self.tokens.ids | listed
        declared = (getattr(tokenizer, "response_template", None) or {}).get("fields", {})
        self.dialect = Dialect(self._apply_template, self._source, self.tokens, listed, declared)
        self.end_of_turn = self.stop_id(self.dialect.endings.stop_token)

    @classmethod
    def load(cls, policy: Policy) -> "Chat":
        """Loads the policy's tokenizer and configs, but no weights."""
        from transformers import AutoConfig, AutoTokenizer, GenerationConfig

        config = policy.load(AutoConfig).get_text_config()
        limit = context_limit_of(policy, config)
        eos = getattr(config, "eos_token_id", None)
        with suppress(BadInputError):  # a model need not have a generation config
            eos = policy.load(GenerationConfig).eos_token_id
        eos_ids = [eos] if isinstance(eos, int) else eos or []
        return cls(policy.load(AutoTokenizer), policy.spec, limit, eos_ids)

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        """The ids that end a reply: the configs', and the template's, which some configs omit."""
        after_calls = self.stop_id(self.dialect.tool_use(True).stop_token)
        stops = {*self._listed_stop_ids, self.end_of_turn, after_calls}
        return tuple(sorted(i for i in stops if i is not None))

    @cached_property
    def plain_reply_start(self) -> str:
        """What a model writes before a reply that has no reasoning, such as an empty thought."""
        prompt = self.render([probes.said("user", probes.QUESTION)])
        text = self.dialect.write(prompt, probes.said("assistant", probes.ANSWER), (), set())[1]
        return text.partition(probes.ANSWER)[0]

    @cached_property
    def largest_number(self) -> float:
        """The largest in the template's code and arguments, and so the furthest that it counts."""
        words = jinja2.Environment().lex(self._source + self._source_for_tools)
        spelt = (text for _, kind, text in words if kind in ("integer", "float"))
        numbers: list[float] = list(map(ast.literal_eval, spelt))
        numbers += (given for given in self._arguments.values() if isinstance(given, int | float))
        return max(numbers, default=0)

    def stop_id(self, token: str) -> int:
        """The id of a stop token, or the EOS id if the template gave no such token."""
        return self._ids.get(token, self.tokenizer.eos_token_id)

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokens.decode(ids)

    def disguise(self, text: str) -> str:
        """Hides text that spells a control token, so that `encode` keeps it as plain text."""
        return str(self.tokens.disguise(text))

    def without_stop(self, ids: Sequence[int]) -> list[int]:
        return list(ids[:-1] if ids and ids[-1] in self.stop_ids else ids)

    def read(
        self,
        ids: Sequence[int],
        prompt: str,
        tools: Sequence[ToolSchema] = (),
        *,
        is_cut_off: bool = False,
    ) -> ParsedReply:
        """Parses sampled ids into the common form. Looks for calls only if there are `tools`."""
        written = self.without_stop(ids)
        stop_token = None if is_cut_off else self.decode(ids[len(written) :])
        return self.dialect.read(self.tokens.decode_disguised(written), prompt, tools, stop_token)

    def prepare(
        self, messages: Sequence[Mapping[str, Any]], tools: Sequence[ToolSchema]
    ) -> list[LogMessage]:
        following = zip_longest(messages, (message["role"] for message in messages[1:]))
        return [self.dialect.prepare(message, tools, role) for message, role in following]

    def render(
        self, messages: Sequence[Mapping[str, Any]], tools: Sequence[ToolSchema] = ()
    ) -> str:
        """Renders a dialogue, ending with the generation prompt."""
        return self.dialect.render(self.prepare(messages, tools), tools, set())

    def render_finished(
        self, messages: Sequence[Mapping[str, Any]], tools: Sequence[ToolSchema] = ()
    ) -> str:
        """Renders a dialogue without a generation prompt."""
        return self.dialect.render(self.prepare(messages, tools), tools, set(), prompt=False)

    def require_rendered(self, roles: Sequence[str], tools: Sequence[ToolSchema] = ()) -> None:
        """Raises BadInputError if the template silently drops a message with one of `roles`."""
        probe = probes.numbered(roles)
        shown = set(probes.NUMBERED.findall(self.render(probe, tools)))
        for message in probe:
            if message["content"] not in shown:
                raise BadInputError(
                    f"The chat template leaves out a {message['role']} message. Set "
                    "policy.chat_template to one that renders it."
                )

    def length_to_write(self, ids: Sequence[int], text: str) -> int:
        """How many of `ids` it takes to write `text`, with which they begin."""
        return bisect_left(
            range(len(ids)), True, key=lambda n: self.decode(ids[:n]).startswith(text)
        )

    def encode(self, rendered: str) -> list[int]:
        """Tokenises rendered text. Adds no BOS token, since the template writes any it needs."""
        tokens = self.tokens
        if tokens.mark not in rendered:
            return self._tokenize(rendered)
        ids: list[int] = []
        for piece in filter(None, tokens.pattern.split(rendered)):
            if piece in tokens.ids:
                ids.append(tokens.ids[piece])
            else:
                ids += self._tokenize(tokens.reveal(piece), split_special_tokens=True)
        return ids

    def encode_continuation(self, rendered: str) -> list[int]:
        """Like `encode`, without the space that SentencePiece puts at the start of a text."""
        if self.tokens.pattern.match(rendered) or not self.tokens.ids:
            return self.encode(rendered)
        return self.encode(next(iter(self.tokens.ids)) + rendered)[1:]

    def _apply_template(
        self, messages: Sequence[LogMessage], tools: Sequence[ToolSchema], prompt: bool
    ) -> str:
        options = {"tokenize": False, "add_generation_prompt": prompt}
        own: dict[str, Any] = {"chat_template": self._source}
        if tools:
            own = {"chat_template": self._source_for_tools, "tools": list(tools)}
        try:
            text = self.tokenizer.apply_chat_template(
                list(messages), **options, **self._arguments | own
            )
        except Exception as error:  # a template is a program, and can raise anything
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
