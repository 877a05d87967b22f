# Derives an advantage and a weight for each turn. CPU only.
.PHONY: credit
credit: $(INSTALLED)
	@$(RUN) --until credit
