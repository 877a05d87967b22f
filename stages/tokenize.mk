# Gives imported logs their token ids, from the policy's chat template. CPU only.
.PHONY: tokenize
tokenize: $(INSTALLED)
	@$(RUN) --until tokenize
