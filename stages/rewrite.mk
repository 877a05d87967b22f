# Rewrites the trajectories that SFT will imitate. It needs a GPU only for a writer of our own.
.PHONY: rewrite
rewrite: $(INSTALLED)
	@$(RUN) --until rewrite
