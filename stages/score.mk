# Runs each scorer over the sample. CPU only.
.PHONY: score
score: $(INSTALLED)
	@$(RUN) --until score
