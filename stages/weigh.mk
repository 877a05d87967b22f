# Derives returns and weights. CPU only.
.PHONY: weigh
weigh: $(INSTALLED)
	@$(RUN) --until weigh
