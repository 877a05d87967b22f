# Gives each trajectory one reward within its task's group, for OAPL and NFT. CPU only.
.PHONY: group
group: $(INSTALLED)
	@$(RUN) --until group
