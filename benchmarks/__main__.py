"""`python -m benchmarks NAME...` runs them, and merges their results into build/bench.json."""

import importlib
import json
import os
import sys
from pathlib import Path

from benchmarks.machine import description
from driftline.core import progress
from driftline.core.errors import suggest

RESULTS = Path("build/bench.json")
_QUIET = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TQDM_DISABLE": "1",
    "TRANSFORMERS_VERBOSITY": "error",
    "VLLM_NO_USAGE_STATS": "1",
}
BENCHMARKS = {
    "train_short": "quickstart_rows:short",
    "train_thinned": "quickstart_rows:thinned",
    "train_shared_prompt": "long_rows:shared_prompt",
    "train_long_reply": "long_rows:long_reply",
    "train_dpo": "long_rows:dpo",
    "train_agent": "long_rows:agent",
    "tree_granite": "families:granite",
    "tree_windowed": "families:windowed",
    "tree_hybrid": "families:hybrid",
    "sample_embedded": "sampling:embedded",
    "sample_vllm": "sampling:with_a_slow_tool",
    "instances": "instances:run",
    "import_logs": "import_logs:run",
    "derive": "derive:run",
    "round": "round:run",
    "memory": "training_memory:on_a_cpu",
    "pairing": "growth:pairing",
    "tokenising": "growth:tokenising",
    "scale": "scale:run",
    "filter": "filtering:run",
    "online_rl": "online_rl:run",
    "race": "race:run",
    "methods_calculator": "methods:on_the_calculator",
    "methods_game": "methods:in_the_game",
    "gpu_train_shared_prompt": "long_rows:shared_prompt_on_a_gpu",
    "gpu_train_long_reply": "long_rows:long_reply_on_a_gpu",
    "gpu_train_dpo": "long_rows:dpo_on_a_gpu",
    "gpu_train_agent": "long_rows:agent_on_a_gpu",
    "gpu_memory": "training_memory:on_a_gpu",
}


def main(names: list[str]) -> None:
    for name in set(names) - BENCHMARKS.keys():
        sys.exit(f"There is no benchmark named '{name}'. {suggest(name, BENCHMARKS)}")
    for variable, value in _QUIET.items():
        os.environ.setdefault(variable, value)
    RESULTS.parent.mkdir(exist_ok=True)
    for name in names:
        progress.say(name)
        module, function = BENCHMARKS[name].split(":")
        figures = getattr(importlib.import_module(f"benchmarks.{module}"), function)()
        results = json.loads(RESULTS.read_bytes()) if RESULTS.exists() else {}
        results[name] = figures | {"machine": description()}
        RESULTS.write_text(json.dumps(results, indent=1) + "\n")
        print(f"{name}: {figures['ratio']:.2f}x" if "ratio" in figures else f"{name}: {RESULTS}")


if __name__ == "__main__":
    main(sys.argv[1:])
