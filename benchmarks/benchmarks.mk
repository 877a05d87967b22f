# docs/commands.md leads to each one's method. All but bench-gate merge into build/bench.json.
.PHONY: bench bench-scale bench-filter bench-gate bench-memory bench-grpo bench-race bench-gpu
.PHONY: bench-methods

WITH_VLLM := sample_embedded sample_vllm
ONLY ?= train_short train_thinned train_shared_prompt train_long_reply train_dpo train_agent \
	tree_granite tree_windowed tree_hybrid $(WITH_VLLM) instances import_logs derive round
ON_A_GPU ?= gpu_train_shared_prompt gpu_train_long_reply gpu_train_dpo gpu_train_agent gpu_memory
HERE = $(filter-out $(WITH_VLLM),$(ONLY))
THERE = $(filter $(WITH_VLLM),$(ONLY))

bench: $(if $(HERE),$(INSTALLED)) $(if $(THERE),$(VLLM_INSTALLED))
	@$(if $(HERE),$(BIN)/python -m benchmarks $(HERE))
	@$(if $(THERE),$(VLLM_BIN)/python -m benchmarks $(THERE))

bench-scale: $(INSTALLED)
	@$(BIN)/python -m benchmarks pairing tokenising scale

bench-filter: $(INSTALLED)
	@$(BIN)/python -m benchmarks filter

bench-gate: $(INSTALLED)
	@$(BIN)/python -m benchmarks.gate

bench-memory: $(INSTALLED)
	@$(BIN)/python -m benchmarks memory

bench-grpo: $(INSTALLED)
	@$(BIN)/python -m benchmarks online_rl

bench-race: $(INSTALLED)
	@$(BIN)/python -m benchmarks race

bench-methods: $(INSTALLED)
	@$(BIN)/python -m benchmarks methods_calculator methods_game

bench-gpu:
	@$(REQUIRE_GPU)
	@$(BARE_PYTHON) -m benchmarks $(ON_A_GPU)
