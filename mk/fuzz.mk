# Each tests/fuzz/NAME.c is a libFuzzer target. Seeds and past finds go in tests/fuzz/corpus/NAME/,
# and an optional dictionary in tests/fuzz/NAME.dict. `make fuzz FUZZERS=NAME` runs one.

FUZZERS ?= $(basename $(notdir $(wildcard tests/fuzz/*.c)))
FUZZ_SECONDS ?= 30

.PHONY: fuzz $(FUZZERS:%=fuzz-%)

fuzz:
	@tools/setup/packages build fuzz
	@$(MAKE) $(ALL_CORES) BUILD=$(BUILD)/fuzz CC=clang CFLAGS='-O1 -g' \
		SANITIZE=fuzzer-no-link,address,undefined $(FUZZERS:%=fuzz-%)

$(FUZZERS:%=$(BUILD)/fuzzers/%): $(BUILD)/fuzzers/%: $(BUILD)/obj/tests/fuzz/%.o \
		$(call archives,$(ALL_LAYERS))
	@mkdir -p $(@D)
	$(call say,LINK) $(LINK) -fsanitize=fuzzer -o $@ $^ $(LIBS)

$(FUZZERS:%=fuzz-%): fuzz-%: $(BUILD)/fuzzers/%
	@echo '  FUZZ  $*'
	@mkdir -p $<.corpus
	@$(TEST_ENV) $< -max_total_time=$(FUZZ_SECONDS) -timeout=20 -artifact_prefix=$<. \
		$(addprefix -dict=,$(wildcard tests/fuzz/$*.dict)) \
		$<.corpus $(wildcard tests/fuzz/corpus/$*) >$<.log 2>&1 || { tail -n 60 $<.log; exit 1; }
