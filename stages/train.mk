# Trains the policy on one device, and resumes from its last whole checkpoint.
.PHONY: train
train: $(INSTALLED)
	@$(RUN) --until train
