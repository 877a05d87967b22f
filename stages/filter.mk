# Drops the trajectories that the recipe's filter refuses, and redacts the rest. CPU only.
.PHONY: filter
filter: $(INSTALLED)
	@$(RUN) --until filter
