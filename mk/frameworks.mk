# The real inference and training frameworks on a mount. Not part of `make test`: their
# environment takes gigabytes. It is the same for every BUILD. ARGS goes to pytest.

FRAMEWORKS := $(CURDIR)/build/frameworks
FRAMEWORKS_PYTHON := $(FRAMEWORKS)/env/bin/python
FRAMEWORKS_ENV = $(TEST_ENV) PYTHONPATH=$(CURDIR)/client/python:$(CURDIR)/tools \
	TIERFS_LIBRARY=$(abspath $(BUILD))/libtierfs.so

.PHONY: test-frameworks

test-frameworks: all $(FRAMEWORKS)/installed
	@tools/setup/test-tools $(TOOLS)
	$(FRAMEWORKS_ENV) $(FRAMEWORKS_PYTHON) -m pytest tests/frameworks $(ARGS)
	$(FRAMEWORKS_ENV) $(FRAMEWORKS_PYTHON) -m pytest tests/python

$(FRAMEWORKS_PYTHON):
	@tools/setup/conda-install $(FRAMEWORKS)/env python=3.13 pytorch-cpu=2.14.1 numpy=2.5.4 pip

$(FRAMEWORKS)/installed: tests/frameworks/requirements.txt | $(FRAMEWORKS_PYTHON)
	$(FRAMEWORKS_PYTHON) -m pip install --quiet --no-deps --no-compile --requirement $<
	@touch $@
