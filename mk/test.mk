# Each folder tests/NAME with C files in it is the Criterion program $(BUILD)/tests/NAME.

# tests/guest changes cgroups and sysctls, so only mk/matrix.mk runs it, in a virtual machine.
TESTS ?= $(filter-out support fuzz guest, \
	$(sort $(patsubst tests/%/,%,$(dir $(wildcard tests/*/*.c)))))
TEST_PROGRAMS = $(TESTS:%=$(BUILD)/tests/%)
TEST_LIBS = $(shell $(PKG_CONFIG) --libs criterion) $(LIBS)
# Criterion passes a test that leaks, unless the report ends in an abort.
TEST_ENV = PATH="$$PATH:$(TOOLS)/bin:/usr/sbin:/sbin" TIERFS_BUILD=$(abspath $(BUILD)) \
	AWS_EC2_METADATA_DISABLED=true TSAN_OPTIONS="halt_on_error=1 $$TSAN_OPTIONS" \
	UBSAN_OPTIONS="print_stacktrace=1 $$UBSAN_OPTIONS" ASAN_OPTIONS="abort_on_error=1 $$ASAN_OPTIONS"
# moto is one Python process, which many tests at once would starve.
STAND_IN_JOBS = $$(PATH="$$PATH:$(TOOLS)/bin"; command -v minio >/dev/null || echo --jobs=2)
# These call the layers directly, and need neither the daemon nor tierctl.
UNIT_TESTS := policy feed backends engine

# The programs have the folders' names, so their objects live elsewhere.
test_objects = $(patsubst %.c,$(BUILD)/obj/%.o,$(wildcard tests/$1/*.c))

$(BUILD)/obj/%.o: %.c $(BUILD)/flags
	@mkdir -p $(@D)
	$(call say,CC) $(CC) $(ALL_CFLAGS) -MMD -MP -c -o $@ $<

$(call archives,support): $(call test_objects,support)
	@mkdir -p $(@D) && rm -f $@
	$(call say,AR) $(AR) qcs $@ $^

# A test program links the layers named here, or else all of them.
layers_policy := cache util
layers_feed := support cache backends util
layers_backends := support backends util
layers_engine := support cache backends util

$(TEST_PROGRAMS): $(BUILD)/tests/%: $$(call test_objects,$$*) \
		$$(call archives,$$(or $$(layers_$$*),support $(ALL_LAYERS)))
	@mkdir -p $(@D)
	$(call say,LINK) $(LINK) -o $@ $(filter %.o,$^) $(filter %.a,$^) $(TEST_LIBS)

# These run on the fake clock, which takes the place of util/clock.c.
$(BUILD)/tests/engine $(BUILD)/tests/feed: $(call test_objects,support/clock)

# tests/engine/overrides.c counts the comparisons of texts.
$(BUILD)/tests/engine: TEST_LIBS += -Wl,--wrap=strcmp

ifneq ($(findstring thread,$(SANITIZE)),)
$(TEST_PROGRAMS): $(call test_objects,support/tsan)
endif

# EMULATOR is the program that runs what a cross-compiler has built, such as qemu-aarch64.
ifneq ($(EMULATOR),)
$(TEST_PROGRAMS) $(BUILD)/tierfs: $(call test_objects,support/emulated)
TEST_ENV += TIERFS_TEST_EMULATOR=$(EMULATOR)
endif

.PHONY: test soak check check-c test-programs $(TESTS:%=check-%)

test-programs: all $(TEST_PROGRAMS)

check: check-c
check-c: $(TESTS:%=check-%)

$(filter-out $(UNIT_TESTS:%=check-%),$(TESTS:%=check-%)): all
$(TESTS:%=check-%): check-%: $(BUILD)/tests/%
	@echo '  TEST  $*'
	@$(TEST_ENV) $(EMULATOR) $< $(STAND_IN_JOBS) $(ARGS)

test:
	@tools/setup/packages build test
	@tools/setup/test-tools $(TOOLS)
	@$(MAKE) $(ALL_CORES) test-programs
	@$(MAKE) -j1 --keep-going check

soak:
	@TIERFS_SOAK=1 $(MAKE) test
