# Plays the training and validation tasks. It holds the model, unless a server samples.
.PHONY: sample
sample: $(INSTALLED)
	@$(RUN) --until sample
