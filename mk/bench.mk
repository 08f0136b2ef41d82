# tierfs beside its peers. ARGS=--help lists the sections and the sizes.

.PHONY: bench check-bench-tables

bench: all
	@$(FRAMEWORKS_ENV) $(PYTHON) -m bench $(ARGS)

check: check-bench-tables

check-bench-tables: all
	@$(FRAMEWORKS_ENV) $(PYTHON) -m pytest --quiet tests/bench
