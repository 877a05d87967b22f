# Names the recipe's data set, or with ARGS=--model its model, and writes its card to data_cards/.
.PHONY: release
release: $(INSTALLED)
	@$(BIN)/driftline release "$(RECIPE)" $(ARGS)
