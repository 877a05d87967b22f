# Derives preference pairs, and the labels of KTO. CPU only.
.PHONY: pair
pair: $(INSTALLED)
	@$(RUN) --until pair
