# Real inference servers on a CPU. Not part of `make test`: their environments take gigabytes. A
# test installs what it needs into build-tools/ when it first runs. ARGS goes to pytest, and
# may name files: ARGS='tests/servers/test_llama.py -k crash'.

SERVERS_PYTHON = $(FRAMEWORKS_ENV) $(TOOLS)/venv/bin/python

.PHONY: test-servers test-llama first-token servers-tools

servers-tools:
	@tools/setup/test-tools $(TOOLS)

test-servers: all servers-tools
	$(SERVERS_PYTHON) -m pytest -o testpaths=tests/servers $(ARGS)

# The part that is small and quick enough for CI.
test-llama: all servers-tools
	$(SERVERS_PYTHON) -m pytest -q tests/servers/test_llama.py tests/servers/test_first_token.py $(ARGS)

first-token: all servers-tools
	@$(SERVERS_PYTHON) -m bench.first_token
