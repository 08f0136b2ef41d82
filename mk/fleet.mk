# A fleet on this machine, to try out.

.PHONY: run-fleet

run-fleet:
	@tools/setup/packages build run fleet
	@$(MAKE) $(ALL_CORES) all
	@tools/setup/conda-server $(TOOLS) minio
	@tools/setup/conda-server $(TOOLS) valkey-server
	@$(TEST_ENV) PYTHONPATH=$(CURDIR)/tools $(PYTHON) -m rig.try_fleet
