# Writes the HTML report, after any missing stages before training.
.PHONY: report
report: $(INSTALLED)
	@$(BIN)/driftline report "$(RECIPE)" --build $(ARGS)
