# Trains the policy as `train.launch` says, and resumes from its last whole checkpoint.
.PHONY: train
train: $(INSTALLED)
	@$(RUN) --until train
