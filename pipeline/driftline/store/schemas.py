"""The Arrow schema of every stored table. docs/commands.md explains the columns."""

import pyarrow as pa

_TEXT, _COUNT, _REAL = pa.string(), pa.int32(), pa.float64()
_IDS = pa.list_(pa.int32())

_EVALUATIONS = pa.schema(
    {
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
)

SCHEMAS: dict[str, pa.Schema] = {
    "tasks": pa.schema(
        {"task_id": _TEXT, "split": _TEXT, "prompt": _TEXT, "answer": _TEXT, "system": _TEXT}
    ),
    "trajectories": pa.schema(
        {
            "trajectory_id": _TEXT,
            "task_id": _TEXT,
            "messages": pa.list_(pa.struct({"role": _TEXT, "content": _TEXT})),
            "n_turns": _COUNT,
            "end_reason": _TEXT,
            "group_digest": _TEXT,
        }
    ),
    "turns": pa.schema(
        {
            "trajectory_id": _TEXT,
            "turn": _COUNT,
            "text": _TEXT,
            "token_ids": _IDS,
            "logprobs": pa.list_(pa.float32()),
            "stop_reason": _TEXT,
            "context_kept": _COUNT,
            "context_added": _IDS,
            "seed": pa.int64(),
        }
    ),
    "scores": pa.schema(
        {
            "trajectory_id": _TEXT,
            "turn": _COUNT,
            "scorer": _TEXT,
            "value": _REAL,
            "status": _TEXT,
            "answer": _TEXT,
            "detail": _TEXT,
            "scored_digest": _TEXT,
        }
    ),
    "weights": pa.schema(
        {"trajectory_id": _TEXT, "task_id": _TEXT, "total_return": _REAL, "weight": _REAL}
    ),
    "dropped": pa.schema({"stage": _TEXT, "id": _TEXT, "reason": _TEXT}),
    "training_log": pa.schema({"step": _COUNT, "metric": _TEXT, "value": _REAL}),
    "evaluations": _EVALUATIONS,
    "greedy_evaluations": _EVALUATIONS,
    "validation_evaluations": _EVALUATIONS,
    "greedy_validation_evaluations": _EVALUATIONS,
}
