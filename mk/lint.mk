# Formatting and static analysis. FILES='a.c b.h' narrows lint-c and format-c to those.

project_files = $(wildcard $(shell git ls-files --cached --others --exclude-standard $1))
FILES ?= $(call project_files,'*.c' '*.h')
SHELL_FILES = $(shell grep -lsE '^.!/bin/(ba)?sh' $(call project_files,.ci tools))
TIDY_TARGETS = $(addprefix tidy/,$(filter %.c,$(FILES)))
LINT_BIN := $(TOOLS)/venv/bin

.PHONY: lint lint-tools lint-c lint-format lint-includes lint-tidy lint-python lint-man lint-shell \
	format format-c

lint: lint-tools
	@$(MAKE) $(ALL_CORES) --keep-going --output-sync \
		lint-c lint-python lint-man lint-shell

lint-tools:
	@tools/setup/packages build lint
	@tools/setup/python-tools $(TOOLS) lint

lint-c: lint-format lint-includes lint-tidy

lint-includes:
	@$(PYTHON) tools/check_includes.py

lint-format:
	@clang-format --dry-run -Werror $(FILES)

lint-tidy:
	@$(MAKE) --keep-going $(TIDY_TARGETS)

tidy/%: FORCE
	@clang-tidy --quiet $* -- -std=c17 $(ALL_CPPFLAGS) -Wall -Wextra -fno-caret-diagnostics

lint-python:
	@$(LINT_BIN)/ruff check --quiet .
	@$(LINT_BIN)/ruff format --quiet --check .
	@$(LINT_BIN)/mypy --no-error-summary $(call project_files,'*.py' ':!tests')

lint-man:
	@mandoc -Tlint -Wwarning $(wildcard man/*.[1-8])

lint-shell:
	@shellcheck $(SHELL_FILES)

format: lint-tools format-c
	$(LINT_BIN)/ruff check --quiet --select I --fix .
	$(LINT_BIN)/ruff format --quiet .

format-c:
	@clang-format -i $(FILES)
