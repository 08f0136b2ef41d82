# Real inference servers on a CPU. Not part of `make test`: their environments take gigabytes. A
# test installs what it needs into build-tools/ when it first runs. ARGS goes to pytest, and
# may name files: ARGS='tests/servers/test_llama.py -k crash'.

.PHONY: test-servers

test-servers: all
	@tools/setup/test-tools $(TOOLS)
	$(FRAMEWORKS_ENV) $(TOOLS)/venv/bin/python -m pytest -o testpaths=tests/servers $(ARGS)
