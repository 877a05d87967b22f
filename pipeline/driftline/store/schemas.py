"""The Arrow schema of every stored table. docs/commands.md explains the columns."""

import pyarrow as pa

_TEXT, _COUNT, _REAL = pa.string(), pa.int32(), pa.float64()
_IDS = pa.list_(pa.int32())
_MESSAGES = pa.list_(pa.struct({"role": _TEXT, "content": _TEXT}))

_TASKS = {"task_id": _TEXT, "split": _TEXT, "prompt": _TEXT, "answer": _TEXT, "system": _TEXT}
_EVALUATIONS = {
    "model": _TEXT,
    "task_id": _TEXT,
    "trajectory_id": _TEXT,
    "solved": pa.bool_(),
    "turns_used": _COUNT,
    "reward": _REAL,
    "solved_at": _COUNT,
    "answers": _COUNT,
    "repeats": _COUNT,
    "cut_off": _COUNT,
    "tokens": _COUNT,
}
_REFERENCE = {
    "trajectory_id": _TEXT,
    "partner_id": _TEXT,
    "logprobs": pa.list_(_REAL),
    "row_digest": _TEXT,
    "turn": _COUNT,
    "partner_turn": _COUNT,
}

_COLUMNS = {
    "tasks": _TASKS,
    "task_columns": {"task_id": _TEXT, "columns": _TEXT},
    "logs": {
        "trajectory_id": _TEXT,
        "task_id": _TEXT,
        "messages": _TEXT,
        "tools": _TEXT,
        "reward": _REAL,
        "label": pa.bool_(),
        "rejected_id": _TEXT,
        "columns": _TEXT,
    },
    "demonstrations": {"task_id": _TEXT, "messages": _MESSAGES},
    "trajectories": {
        "trajectory_id": _TEXT,
        "task_id": _TEXT,
        "messages": _MESSAGES,
        "n_turns": _COUNT,
        "end_reason": _TEXT,
        "group_digest": _TEXT,
        "round": _COUNT,
    },
    "turns": {
        "trajectory_id": _TEXT,
        "turn": _COUNT,
        "text": _TEXT,
        "token_ids": _IDS,
        "logprobs": pa.list_(pa.float32()),
        "stop_reason": _TEXT,
        "context_kept": _COUNT,
        "context_added": _IDS,
        "seed": pa.int64(),
        "tool_status": _TEXT,
    },
    "branches": {"trajectory_id": _TEXT, "parent_id": _TEXT, "turn": _COUNT},
    "events": {"trajectory_id": _TEXT, "turn": _COUNT, "event": _TEXT, "count": _COUNT},
    "steps": {
        "trajectory_id": _TEXT,
        "turn": _COUNT,
        "reward": _REAL,
        "state_key": _TEXT,
        "failure": _TEXT,
    },
    "scores": {
        "trajectory_id": _TEXT,
        "turn": _COUNT,
        "scorer": _TEXT,
        "value": _REAL,
        "status": _TEXT,
        "answer": _TEXT,
        "detail": _TEXT,
        "scored_digest": _TEXT,
    },
    "comparisons": {
        "scorer": _TEXT,
        "task_id": _TEXT,
        "first_id": _TEXT,
        "second_id": _TEXT,
        "forward": _TEXT,
        "backward": _TEXT,
        "winner_id": _TEXT,
        "detail": _TEXT,
    },
    "weights": {"trajectory_id": _TEXT, "task_id": _TEXT, "total_return": _REAL, "weight": _REAL},
    "advantages": {
        "trajectory_id": _TEXT,
        "task_id": _TEXT,
        "turn": _COUNT,
        "history": _TEXT,
        "advantage": _REAL,
        "weight": _REAL,
        "reason": _TEXT,
    },
    "pairs": {
        "task_id": _TEXT,
        "chosen_id": _TEXT,
        "rejected_id": _TEXT,
        "margin": _REAL,
        "turn": _COUNT,
        "objective": _TEXT,
    },
    "labels": {
        "trajectory_id": _TEXT,
        "task_id": _TEXT,
        "desirable": pa.bool_(),
        "partner_id": _TEXT,
        "turn": _COUNT,
        "partner_turn": _COUNT,
    },
    "groups": {"trajectory_id": _TEXT, "task_id": _TEXT, "reward": _REAL, "solved": pa.bool_()},
    "reference_logprobs": _REFERENCE,
    "reference_token_logprobs": _REFERENCE,
    "pilot": {"task_id": _TEXT, "success": _REAL, "rollouts": _COUNT, "round": _COUNT},
    "dropped": {"stage": _TEXT, "id": _TEXT, "reason": _TEXT},
    "training_log": {"step": _COUNT, "metric": _TEXT, "value": _REAL, "round": _COUNT},
    "evaluation_tasks": _TASKS,
    "evaluations": _EVALUATIONS,
    "greedy_evaluations": _EVALUATIONS,
    "validation_evaluations": _EVALUATIONS,
    "greedy_validation_evaluations": _EVALUATIONS,
    "round_evaluations": _EVALUATIONS | {"round": _COUNT},
    "budget_evaluations": _EVALUATIONS | {"budget": _COUNT, "feedback": pa.bool_()},
    "benchmarks": {
        **dict.fromkeys(("model", "benchmark", "task"), _TEXT),
        "doc_id": _COUNT,
        "doc_hash": _TEXT,
        "metric": _TEXT,
        "value": _REAL,
        "higher_is_better": pa.bool_(),
    },
}
_COLUMNS |= {f"rewritten_{table}": _COLUMNS[table] for table in ("trajectories", "turns")}
SCHEMAS: dict[str, pa.Schema] = {table: pa.schema(columns) for table, columns in _COLUMNS.items()}

OPTIONAL = {"pairs": ("turn", "objective")} | dict.fromkeys(
    ("labels", "reference_logprobs", "reference_token_logprobs"), ("turn", "partner_turn")
)
"""Columns that are stored only where some row has a value. `scan` reads the others as null."""
