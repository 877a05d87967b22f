# Plays the held-out tasks with both models, one after the other, and compares them.
.PHONY: evaluate
evaluate: $(INSTALLED)
	@$(RUN) --until evaluate
