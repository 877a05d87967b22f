"""What is sampled or imported equals what each model's own template renders."""

import json
import random
from copy import deepcopy
from importlib import resources

import pytest
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

from driftline import BadInputError, Environment, Response
from driftline.core.logs import Log
from driftline.core.records import replay, token_sequences, turn_alone, without_reasoning
from driftline.core.sandbox.running import Execution
from driftline.environments.calling import Toolbox, ToolEnvironment
from driftline.models.chat import Chat
from driftline.models.conversation import Conversation
from driftline.models.dialects.rendering import Repair
from driftline.models.policy import PolicySpec
from driftline.models.tool_calls import read_calls
from driftline.rollouts.tokenizing import tokenize_log
from support.dialects import GRANITE, chat_for, tokenizer_for
from support.models import trl_template
from support.scripted import TASK, Replies, play

_PROPERTIES = {
    "item": {"type": "string", "description": "Its name"},
    "shelf": {"type": "integer", "description": "Where"},
}
_FUNCTION = {
    "name": "get-stock",
    "description": "Units in store.",
    "parameters": {"type": "object", "properties": _PROPERTIES, "required": ["item"]},
}
TOOLS = [{"type": "function", "function": _FUNCTION}]
ASKED, AGAIN = TASK.opening[0], {"role": "user", "content": "That is not correct. Try again."}
BOLT, NUT = {"item": "  007\nb", "shelf": 2}, {"item": "12"}

# A family's template, its arguments, how it thinks, and how it ends an answer and a call.
FAMILIES = {
    "qwen3": ("qwen3", {}, "<think>\n{}\n</think>\n\n", "<|im_end|>", "<|im_end|>"),
    "qwen3.5": ("qwen3_5_think", {}, "{}\n</think>\n\n", "<|im_end|>", "<|im_end|>"),
    "gpt-oss": (
        *("gptoss", {}),
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>",
        *("<|return|>", "<|call|>"),
    ),
    "gemma4": (
        *("gemma4_v10", {"enable_thinking": True}, "<|channel>thought\n{}\n<channel|>"),
        *("<turn|>", "<|tool_response>"),
    ),
    "glm4.5": ("glm4moe", {}, "\n<think>{}</think>\n", "<|user|>", "<|observation|>"),
    "glm5": ("glm5_2", {}, "{}</think>", "<|user|>", "<|observation|>"),
    "mistral": ("mistral_medium_3_5", {}, "[THINK]{}[/THINK]", "</s>", "</s>"),
    "deepseek4": ("deepseekv4_1_flash", {}, "{}</think>", "</s>", "</s>"),
    "deepseek3": ("deepseekv3_v5", {}, None, "</s>", "</s>"),
    "llama": ("llama3_1", {}, None, "<|eot_id|>", "<|eot_id|>"),
    "granite": (GRANITE, {}, None, "<|end_of_text|>", "<|end_of_text|>"),
    "lfm2.5": ("lfm2_2_5_v4", {}, "<think>{}</think>", "<|im_end|>", "<|im_end|>"),
    "inkling": (
        *("inkling", {}),
        "<|content_thinking|>{}<|end_message|><|message_model|><|content_text|>",
        *["<|content_model_end_sampling|>"] * 2,
    ),
}
THINKERS = [name for name, family in FAMILIES.items() if family[2]]


class Family:
    def __init__(self, name):
        template, self.arguments, self.thought, self.stop, self.call_stop = FAMILIES[name]
        self.name, self.chat = name, chat_for(template, **self.arguments)
        if name.startswith("deepseek"):
            self.stop = self.call_stop = "<\uff5cend\u2581of\u2581sentence\uff5c>"

    def served(self, messages, tools=(), prompt=True):
        """By transformers alone, with the key for reasoning and the arguments that it takes."""
        messages, source = deepcopy(messages), self.chat.tokenizer.chat_template
        for message in messages:
            if "reasoning_content" in message:
                message["thinking"] = message["reasoning_content"]
            for one in message.get("tool_calls", ()) if self.name == "deepseek3" else ():
                one["function"]["arguments"] = json.dumps(one["function"]["arguments"])
        return self.chat.tokenizer.apply_chat_template(
            messages,
            tools=list(tools) or None,
            tokenize=False,
            add_generation_prompt=prompt,
            chat_template=source.replace('strftime_now("%Y-%m-%d")', '"2026-01-01"'),
            **self.arguments,
        )

    def says(self, content, thought="Hm.", calls=()):
        message = {"role": "assistant", "content": content}
        message |= {"reasoning_content": thought} if self.thought and thought else {}
        return message | ({"tool_calls": list(calls)} if calls else {})

    def sampled(self, text):
        return self.chat.encode(text + self.stop)

    def spelled(self, text):
        return [token for character in text for token in self.chat.encode(character)]

    def with_calls(self):
        """Parallel ones where the template takes them, then a further one, and two answers."""
        count = 1 if self.name in ("gpt-oss", "llama") else 2
        first = [call(0, BOLT), call(1, NUT)][:count]
        return [
            *(ASKED, self.says("", calls=first), *map(result, first)),
            *(self.says("", "More.", [call(count, NUT)]), result(call(count, NUT))),
            *(self.says("6", "Done."), AGAIN, self.says("5", "Ah.")),
        ]


def call(number, arguments):
    function = {"name": "get-stock", "arguments": arguments}
    return {"id": f"call{number:05d}", "type": "function", "function": function}


def result(one):
    content = f"stock of {one['function']['arguments']['item']}"
    return {"role": "tool", "content": content, "tool_call_id": one["id"], "name": "get-stock"}


def imported(chat, messages, tools=TOOLS):
    return tokenize_log(chat, Log("a", "t", messages, tools))


def context_of(chat, turns, turn):
    return chat.decode(turn_alone(turns, turn.turn)[0].context_added)


def from_question(text):
    return text[text.index(TASK.prompt) :]


class Stock(Toolbox):
    def run(self, call):
        assert call.arguments in (BOLT, NUT)
        return Execution("ok", f"stock of {call.arguments['item']}")


class Store(ToolEnvironment):
    """Has the one tool, and gives a wrong answer another try."""

    def tools(self):
        return TOOLS

    def toolbox(self):
        return Stock()

    def respond(self, task, turns):
        response = super().respond(task, turns)
        return Response([AGAIN]) if response.end_reason == "answered" else response


@pytest.fixture(params=FAMILIES)
def family(request):
    return Family(request.param)


@pytest.fixture(params=THINKERS)
def thinker(request):
    return Family(request.param)


def test_an_imported_dialogue_is_what_the_template_renders(family):
    chat, messages = family.chat, family.with_calls()
    turns, repairs = imported(chat, messages)
    places = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    lists_tools = family.name != "deepseek3"
    assert repairs == (set() if lists_tools else {Repair.TOOLS_IN_PROMPT})
    compared = str if lists_tools else from_question
    for turn, place in zip(turns, places, strict=True):
        context = context_of(chat, turns, turn)
        assert compared(context) == compared(family.served(messages[:place], TOOLS))
        stop = family.call_stop if "tool_calls" in messages[place] else family.stop
        assert turn.token_ids[-1:] == chat.encode(stop)
        assert turn.token_ids[-1] in chat.stop_ids
        finished = family.served(messages[: place + 1], TOOLS, prompt=False)
        assert finished.rstrip().removesuffix(stop).endswith(context[-8:] + turn.text)


def test_sampling_the_same_ids_gives_the_same_contexts_calls_and_answers(family):
    written, _ = imported(family.chat, family.with_calls())
    engine = Replies(family.chat, *(turn.token_ids for turn in written))
    played = play(family.chat, engine, environment=Store(), max_tokens=1000)
    assert played.end_reason == "solved"
    assert [turn.tool_status for turn in played.turns] == ["ok", "ok", None, None]
    assert token_sequences(played.turns) == token_sequences(written)
    assert [without_reasoning(turn.reply).strip() for turn in played.turns[2:]] == ["6", "5"]
    assert [turn.text for turn in played.turns] == [turn.text for turn in written]


def test_a_right_answer_in_the_reasoning_does_not_count_and_the_history_is_the_templates(thinker):
    thought = r"Maybe \boxed{5}."
    engine = Replies(thinker.chat, thinker.sampled(thinker.thought.format(thought) + "It is 6."))
    played = play(thinker.chat, engine, environment={"max_turns": 2})
    assert played.end_reason == "max_turns"
    history = thinker.served([ASKED, thinker.says("It is 6.", thought), AGAIN])
    assert thinker.chat.decode(engine.requests[1].prompt_ids) == history


def test_a_reply_that_is_cut_off_in_its_reasoning_has_no_answer_and_the_dialogue_goes_on(thinker):
    ids = thinker.chat.encode(thinker.thought.partition("{}")[0] + "So 5")
    engine = Replies(thinker.chat, ids)
    played = play(thinker.chat, engine, environment={"max_turns": 2}, max_tokens=len(ids))
    assert not without_reasoning(played.messages[1]["content"]).strip()
    history = thinker.served([ASKED, thinker.says("", "So 5"), AGAIN])
    assert thinker.chat.decode(engine.requests[1].prompt_ids) == history


@pytest.mark.parametrize(
    "form", [{"reasoning": "So 5", "content": None}, {"content": "<think>So 5"}]
)
def test_a_log_that_is_cut_off_in_its_reasoning_does_not_close_it(thinker, form):
    reply = {"role": "assistant", "finish_reason": "length"} | form
    [turn], _ = imported(thinker.chat, [ASKED, reply], [])
    assert turn.text == thinker.thought.partition("{}")[0] + "So 5"


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking", "content"])
def test_logged_reasoning_is_trained_in_the_familys_markers(thinker, key):
    given = {key: "<think>Add.</think>\n5"} if key == "content" else {"content": "5", key: "Add."}
    [turn], _ = imported(thinker.chat, [ASKED, {"role": "assistant"} | given], [])
    assert turn.text.removesuffix("<|end_message|>") == thinker.thought.format("Add.") + "5"


def test_a_spelled_marker_ends_no_reasoning(thinker):
    opening, closing = thinker.thought.split("{}")
    spelled = thinker.spelled(closing + r"\boxed{5}")
    ids = [*thinker.chat.encode(opening + "a"), *spelled, *thinker.sampled(closing + "6")]
    [turn] = play(thinker.chat, Replies(thinker.chat, ids), environment="single").turns
    assert without_reasoning(turn.reply).strip() == "6"


def test_a_spelled_marker_in_the_answer_hides_nothing(thinker):
    answer = f"5, and {thinker.thought.format('x').strip()} is a tag"
    ids = [*thinker.chat.encode(thinker.thought.format("a")), *thinker.spelled(answer)]
    engine = Replies(thinker.chat, ids + thinker.sampled(""))
    [turn] = play(thinker.chat, engine, environment="single").turns
    assert without_reasoning(turn.reply).strip() == answer


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() - {"llama", "deepseek4"}))
def test_a_spelled_call_is_no_call(name):
    """The two that are left out write a call in ordinary tokens."""
    family = Family(name)
    [written], _ = imported(family.chat, [ASKED, family.says("", None, [call(0, NUT)])])
    assert read_calls(family.chat.read(written.token_ids, "", TOOLS).text)
    spelled = family.chat.read(family.spelled(written.text) + family.sampled(""), "", TOOLS)
    assert read_calls(spelled.text) == []


def test_given_text_never_becomes_a_control_token(family):
    def control_tokens(text):
        first = call(0, {"item": text})
        messages = [ASKED, family.says("", text, [first]), result(first), family.says(text, text)]
        turns, _ = imported(family.chat, messages)
        special = family.chat.tokens.ids.values()
        return [[i for i in replay(turns[:n]).ids if i in special] for n in (1, 2)]

    assert all(expected := control_tokens("plain"))
    assert control_tokens("".join(family.chat.tokens.ids)) == expected


@pytest.mark.parametrize("damage", ["cut", "garbled"])
def test_a_malformed_call_is_known_and_the_model_is_told(family, damage):
    [written], _ = imported(family.chat, [ASKED, family.says("", calls=[call(0, NUT)])])
    start = written.text.index("item")
    rest = "" if damage == "cut" else written.text[written.text.index("12") :]
    ids = family.chat.encode(written.text[:start] + rest + family.call_stop)
    engine = Replies(family.chat, ids, family.sampled("5"))
    played = play(family.chat, engine, environment=Store(), max_tokens=1000)
    assert ([t.tool_status for t in played.turns], played.end_reason) == (["error", None], "solved")
    assert "The call cannot be read" in family.chat.decode(engine.requests[1].prompt_ids)


def test_any_tokens_at_all_can_be_read_and_continued(family):
    class Obliging(Toolbox):
        def run(self, call):
            return Execution("ok", "1")

    class Insistent(Store):
        def toolbox(self):
            return Obliging()

    chat, chance = family.chat, random.Random(0)
    tags = [i for i in chat.tokenizer.added_tokens_decoder if i not in chat.stop_ids]
    words = ["a", "\n", "final", "analysis", "thought", " to=f", "{", "}", "<think>"]
    pieces = [[tag] for tag in tags] + [chat.encode(word) for word in words]
    for length in [0, *range(1, 16)]:
        ids = [token for piece in chance.choices(pieces, k=length) for token in piece]
        engine = Replies(chat, [*ids, chance.choice(chat.stop_ids)])
        played = play(chat, engine, environment=Insistent(max_turns=2), max_tokens=1000)
        assert replay(played.turns).ids[: -len(ids) - 1] == engine.requests[1].prompt_ids


def test_results_stand_where_their_calls_do(family):
    calls = [call(0, BOLT) | {"id": "x"}, call(1, NUT) | {"id": "y"}]
    start, end = [ASKED, family.says("", calls=calls)], [family.says("5")]
    in_order, _ = imported(family.chat, [*start, *map(result, calls), *end])
    swapped, _ = imported(family.chat, [*start, *map(result, calls[::-1]), *end])
    text = family.chat.decode(replay(swapped).ids)
    assert swapped == in_order and text.index("stock of   007") < text.index("stock of 12")


@pytest.mark.parametrize("name", ["gpt-oss", "llama"])
def test_parallel_calls_take_turns_where_the_template_has_one_at_a_time(name):
    family, calls = Family(name), [call(0, BOLT), call(1, NUT)]
    given = [ASKED, family.says("", None, calls), *map(result, calls), family.says("5")]
    turns, repairs = imported(family.chat, given)
    apart = [m for one in calls for m in (family.says("", None, [one]), result(one))]
    assert context_of(family.chat, turns, turns[1]) == family.served([ASKED, *apart], TOOLS)
    assert repairs == {Repair.ONE_CALL_A_TURN}


@pytest.mark.parametrize(
    ("name", "repair", "is_trained"),
    [
        ("qwen3.5", None, True),
        ("mistral", None, True),
        ("gpt-oss", Repair.WORDS_AS_REASONING, True),
        ("gemma4", Repair.WORDS_FIRST, True),
        ("llama", Repair.WORDS_DROPPED, False),
    ],
)
def test_words_beside_a_call_are_kept_or_their_loss_is_reported(name, repair, is_trained):
    family = Family(name)
    [turn], repairs = imported(family.chat, [ASKED, family.says("Wait.", calls=[call(0, NUT)])])
    assert (repairs, "Wait." in turn.text) == ({repair} - {None}, is_trained)
    assert turn.text.find("Wait.") < turn.text.index("get-stock")


@pytest.mark.parametrize(
    ("name", "written"),
    [
        (
            "gpt-oss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary "
            'to=functions.get-stock <|constrain|>json<|message|>{"item":"12"}',
        ),
        ("llama", '<|python_tag|>{"name":"get-stock","parameters":{"item":"12"}}'),
        ("mistral", 'One moment.[TOOL_CALLS]get-stock[ARGS]{"item":"12"}'),
        ("granite", '<tool_call>{"arguments":{"item":"12"},"name":"get-stock"}</tool_call>'),
    ],
)
def test_a_call_that_the_template_would_spell_otherwise_keeps_its_ids(name, written):
    family = Family(name)
    engine = Replies(family.chat, family.chat.encode(written + family.call_stop), "5")
    played = play(family.chat, engine, environment=Store())
    assert played.turns[0].tool_status == "ok" and len(token_sequences(played.turns)) == 1


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("deepseekv3_v5", "<\uff5cAssistant\uff5c><think>Add.</think>5"),
        ("gemma4_v10", "<|turn>model\n<|channel>thought\nAdd.\n<channel|>5"),
        ("qwen3_5_nothink", "assistant\n<think>\nAdd.\n</think>\n\n5"),
    ],
)
def test_reasoning_takes_the_place_of_an_empty_thought_in_the_prompt(template, expected):
    chat = chat_for(template)
    turns, repairs = imported(
        chat, [ASKED, {"role": "assistant", "content": "5", "thinking": "Add."}], []
    )
    assert chat.decode(replay(turns).ids[:-1]).endswith(expected)
    assert repairs == {Repair.THINKING_TURNED_ON}


def test_examples_in_the_common_form_are_shown_in_the_models_own():
    family, written = Family("gemma4"), json.dumps({"name": "get-stock", "arguments": NUT})
    common = {"role": "assistant", "content": f"<tool_call>{written}</tool_call>"}
    rest = [result(call(0, NUT)), family.says("5", None), AGAIN]
    own = family.says("", None, [call(0, NUT)])
    context = Conversation(family.chat, [ASKED, common, *rest], TOOLS).context
    assert family.chat.decode(context) == family.served([ASKED, own, *rest], TOOLS)


def test_a_tool_without_descriptions_is_still_shown(family):
    bare = {"name": "get-stock", "parameters": {"properties": {"item": {"type": "string"}}}}
    assert "get-stock" in family.chat.render([ASKED], [{"type": "function", "function": bare}])


def test_a_stop_text_counts_only_in_the_answer(thinker):
    class Stopping(Environment):
        stop_texts = ("</answer>",)

        def respond(self, task, turns):
            return Response(end_reason="done")

    wanted = thinker.thought.format("<answer>4</answer>") + "<answer>5</answer>"
    engine = Replies(thinker.chat, thinker.sampled(wanted + " and on"))
    assert play(thinker.chat, engine, environment=Stopping()).turns[0].text == wanted


@pytest.mark.parametrize(
    ("template", "changes"),
    [
        ("gptoss", {"analysis": "musing", "You are ChatGPT": "You are a shop's assistant"}),
        ("qwen3", {"think>": "reason>", "tool_call>": "use>", '"arguments"': '"input"'}),
        ("mistral_medium_3_5", {"THINK]": "PLAN]", "[TOOL_CALLS]": "[CALL]", "[ARGS]": "[WITH]"}),
    ],
)
def test_an_edited_template_is_understood_from_what_it_renders(template, changes):
    source = trl_template(template)
    for old, new in changes.items():
        source = source.replace(old, new)
    family = Family("gpt-oss" if template == "gptoss" else "qwen3")
    family.chat = chat_for(source)
    written, repairs = imported(family.chat, family.with_calls())
    engine = Replies(family.chat, *(turn.token_ids for turn in written))
    played = play(family.chat, engine, environment=Store(), max_tokens=1000)
    assert (repairs, played.end_reason) == (set(), "solved")
    assert [without_reasoning(turn.reply).strip() for turn in played.turns[2:]] == ["6", "5"]
    last = family.chat.decode(engine.requests[-1].prompt_ids)
    assert last == family.served(family.with_calls()[:-1], TOOLS)


def test_a_tokenizers_own_response_template_reads_a_format_that_nobody_else_knows():
    block = '"<tool_call>\\n" + call.function | tojson + "\\n</tool_call>"'
    own = '"<do>" + call.function.name + "\\n" + call.function.arguments.items() | map("join", ": ") | join("\\n") + "</do>"'  # noqa: E501
    tokenizer = tokenizer_for(GRANITE.replace(block, own))
    assert Chat(tokenizer, PolicySpec()).dialect.tool_use(True).format is None
    field = {
        "open_pattern": r"<do>(?P<name>\S+)",
        "close": "</do>",
        "content": "kv-lines",
        "repeats": True,
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
    }
    tokenizer.response_template = {
        "start_anchor": "<|end_of_role|>",
        "fields": {"tool_calls": field},
    }
    chat = Chat(tokenizer, PolicySpec())
    [found] = read_calls(chat.read(chat.encode("<do>get-stock\nshelf: 3</do>"), "", TOOLS).text)
    assert (found.name, found.arguments) == ("get-stock", {"shelf": 3})


def test_every_template_of_trl_reads_back_what_it_writes():
    files = (resources.files("trl") / "chat_templates").iterdir()
    names = [file.name.removesuffix(".jinja") for file in files if file.name.endswith(".jinja")]
    family, with_own_calls = Family("qwen3"), 0
    messages = [ASKED, family.says("", calls=[call(0, BOLT)]), result(call(0, BOLT))]
    for name in (name for name in names if "_training" not in name):
        try:
            chat = chat_for(name)
            turns, _ = imported(chat, [*messages, family.says("5", "So 4.")])
        except BadInputError:  # a few take only lists of content parts
            assert name.startswith(("idefics", "llava", "smolvlm")), name
            continue
        calling, answering = (
            chat.read(turn.token_ids, context_of(chat, turns, turn), TOOLS).text for turn in turns
        )
        assert [one.arguments for one in read_calls(calling)] == [BOLT], name
        assert (without_reasoning(answering).strip(), "So 4." in answering) == ("5", True), name
        with_own_calls += chat.dialect.tool_use(True).format is not None
    assert with_own_calls >= 77


@pytest.mark.slow
def test_granites_real_template_and_tokenizer():
    name = "ibm-granite/granite-4.0-350m"
    try:  # by the file's name, since the cache may hold only the config that `estimate` reads
        hf_hub_download(name, "tokenizer.json")
    except OSError:
        pytest.skip(f"needs the tokenizer of {name} from the Hub")
    family = Family("granite")
    family.chat = Chat(AutoTokenizer.from_pretrained(name), PolicySpec())
    test_an_imported_dialogue_is_what_the_template_renders(family)
    test_sampling_the_same_ids_gives_the_same_contexts_calls_and_answers(family)
