"""Saves a trained model so that it loads wherever its original checkpoint did."""

import copy
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from driftline.core import progress
from driftline.core.errors import one_line
from driftline.models.loading import load_in_float32, quantisation_of
from driftline.models.multimodal import is_multimodal
from driftline.models.rounding import declare_dtype, rounded_tensors

if TYPE_CHECKING:  # the GPU checks run without pydantic
    from driftline.models.policy import Policy

_PROCESSOR_FILES = ("*processor_config.json", "audio_tokenizer_config.json")


def write_model(model: Any, original: "Policy", folder: Path, dtype: str) -> None:
    """Saves a float32 model in `dtype`, with the original's other files except the tokenizer.

    The model itself is left as it is, so training can go on.
    """
    spec = original.spec  # the files of a Hub model are in the cache that loading has filled
    source = Path(cached_file(spec.model, "config.json", revision=spec.revision)).parent
    config, stored = original.load(AutoConfig), _stored_tensors(source)
    state = model.state_dict(keep_vars=True)
    if dtype != "float32":
        rounded = {old: new.cpu() for old, new in rounded_tensors(model, getattr(torch, dtype))}
        exact = set() if config.dtype == torch.float32 else _float32_names(stored)
        state = {n: t if n in exact else rounded.get(t, t) for n, t in state.items()}
    state = {name: tensor.detach() for name, tensor in state.items()}
    model.save_pretrained(folder, state_dict=state, save_original_format=True)

    written = copy.deepcopy(model.config)
    declare_dtype(written, getattr(torch, dtype))
    written.get_text_config().use_cache = written.use_cache = True  # Trainer turns it off
    written.save_pretrained(folder)
    if not quantisation_of(config):  # quantised tensors would not match the new config
        _add_tensors(folder, _unloaded_tensors(model, stored, _stored_tensors(folder)))
    if is_multimodal(model.config):
        _copy_processor(original, source, folder)


def write_rounded_copy(policy: "Policy", folder: Path, dtype: str) -> None:
    """Saves the policy in `dtype`, without its adapter, for an engine that loads from files."""
    base = replace(policy, spec=policy.spec.model_copy(update={"adapter": None}))
    write_model(load_in_float32(base), base, folder, dtype)
    base.load(AutoTokenizer).save_pretrained(folder)


def _stored_tensors(folder: Path) -> dict[str, Path]:
    """The file of each tensor in a checkpoint."""
    if (whole := folder / SAFE_WEIGHTS_NAME).is_file():
        with safe_open(whole, "pt") as file:
            return dict.fromkeys(file.keys(), whole)
    if (index := folder / SAFE_WEIGHTS_INDEX_NAME).is_file():
        shards = json.loads(index.read_bytes())["weight_map"]
        return {name: folder / shard for name, shard in shards.items()}
    return {}


def _float32_names(stored: dict[str, Path]) -> set[str]:
    """The tensors that a 16-bit checkpoint keeps in float32, such as recurrent decay rates."""
    names: set[str] = set()
    for shard in set(stored.values()):
        with safe_open(shard, "pt") as file:
            names.update(n for n in file.keys() if file.get_slice(n).get_dtype() == "F32")  # noqa: SIM118
    return set() if len(names) == len(stored) else names


def _unloaded_tensors(
    model: Any, stored: dict[str, Path], written: dict[str, Path]
) -> dict[str, Tensor]:
    """The tensors that transformers skips but other engines read, such as a draft head's."""
    if not written.keys() - {"lm_head.weight"} <= stored.keys():
        return {}  # saving has renamed the weights, so an old name may be that of a trained one
    skipped = model._keys_to_ignore_on_load_unexpected or ()
    tensors = {}
    for name in stored.keys() - written.keys():
        if any(re.search(pattern, name) for pattern in skipped):
            with safe_open(stored[name], "pt") as file:
                tensors[name] = file.get_tensor(name)
    return tensors


def _add_tensors(folder: Path, tensors: dict[str, Tensor]) -> None:
    if not tensors:
        return
    shard = max(_stored_tensors(folder).values())
    longer = shard.with_suffix(".partial")  # the shard is mapped while it is read
    save_file(load_file(shard) | tensors, longer, metadata={"format": "pt"})
    longer.replace(shard)
    if (index := folder / SAFE_WEIGHTS_INDEX_NAME).is_file():
        listing = json.loads(index.read_bytes())
        listing["weight_map"] |= dict.fromkeys(tensors, shard.name)
        listing["metadata"]["total_size"] += sum(tensor.nbytes for tensor in tensors.values())
        index.write_text(json.dumps(listing, indent=2, sort_keys=True))


def _copy_processor(original: "Policy", source: Path, folder: Path) -> None:
    """Copies the processor's files. Loading it instead would need image and audio libraries."""
    spec, patterns = original.spec, list(_PROCESSOR_FILES)
    if not spec.chat_template:  # a processor would prefer this file to the recipe's template
        patterns.append("chat_template.json")
    if spec.trust_remote_code:
        patterns.append("*.py")
    if not Path(spec.model).is_dir():
        try:
            snapshot_download(spec.model, revision=spec.revision, allow_patterns=patterns)
        except Exception as error:  # no reason to lose a trained model
            progress.warn(
                f"The Hub did not serve the processor's files of {spec.model} ({one_line(error)}). "
                f"To use the model on images or sound, copy any that it lacks: {patterns[0]}."
            )
    for file in (file for pattern in patterns for file in source.glob(pattern)):
        shutil.copyfile(file, folder / file.name)
