# Scores the paired rows under the starting policy. It holds a model.
.PHONY: reference
reference: $(INSTALLED)
	@$(RUN) --until reference
