# Reads the sources and splits them. CPU only; it needs the network for a Hub data set.
.PHONY: tasks
tasks: $(INSTALLED)
	@$(RUN) --until tasks
