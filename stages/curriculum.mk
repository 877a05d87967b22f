# Runs the first round's pilot, and shares out its rollouts. Holds the policy.
.PHONY: curriculum
curriculum: $(INSTALLED)
	@$(RUN) --until curriculum
