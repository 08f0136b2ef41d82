# tierfs. `make help` lists the targets and the variables.
#
# Every mk/*.mk is included below, and joins in by adding prerequisites:
#   all: FILE              built by plain `make`
#   check: TARGET          run by `make test`, once what the tests need is installed
#   install: TARGET        copies into $(DESTDIR)$(BINDIR), $(LIBDIR), $(INCLUDEDIR) and so on
#   uninstall: TARGET      removes the same files
# They may use $(call objects,FOLDERS), $(call archives,LAYERS), $(LINK), $(LIBS), $(PYTHON), and
# $(TEST_ENV) in front of a command that tests.

VERSION := 0.1.0

BUILD ?= build
CFLAGS ?= -O2 -g
SANITIZE ?=
WERROR ?=
PKG_CONFIG ?= pkg-config
# Prefixes, such as conda environments, whose libraries are used before the system's. The first wins.
LIBRARIES ?=

PREFIX ?= /usr/local
BINDIR ?= $(PREFIX)/bin
LIBDIR ?= $(PREFIX)/lib
INCLUDEDIR ?= $(PREFIX)/include
DATADIR ?= $(PREFIX)/share
MANDIR ?= $(DATADIR)/man

# Test servers and Python tools that the machine lacks are installed here, for every BUILD.
TOOLS := $(CURDIR)/build-tools
PYTHON ?= $(firstword $(wildcard $(TOOLS)/venv/bin/python3) python3)

.DEFAULT_GOAL := all
.DELETE_ON_ERROR:
.SECONDEXPANSION:
SILENT := $(findstring s,$(firstword -$(MAKEFLAGS)))
MAKEFLAGS += --no-builtin-rules --no-print-directory

PACKAGES := fuse3 liburing libcurl libxxhash sqlite3 libcrypto expat jansson libmicrohttpd hiredis \
	mount
LIBRARY_PREFIXES := $(abspath $(LIBRARIES))
$(foreach prefix,$(LIBRARY_PREFIXES),$(if $(wildcard $(prefix)/lib/pkgconfig),, \
	$(error LIBRARIES names $(prefix), which has no lib/pkgconfig)))
ifneq ($(LIBRARY_PREFIXES),)
export PKG_CONFIG_PATH := $(subst : ,:,$(LIBRARY_PREFIXES:%=%/lib/pkgconfig:))$(PKG_CONFIG_PATH)
endif
# Before make 4.4, $(shell) does not see what a makefile exports.
package_flags = $(shell PKG_CONFIG_PATH='$(PKG_CONFIG_PATH)' $(PKG_CONFIG) $1 $(PACKAGES) 2>/dev/null)
PACKAGE_CFLAGS := $(patsubst -I%,-isystem %,$(LIBRARY_PREFIXES:%=-I%/include) \
	$(call package_flags,--cflags))
# A prefix's iconv.h hides the C library's, and needs its own library.
PACKAGE_LIBS := $(foreach prefix,$(LIBRARY_PREFIXES),-L$(prefix)/lib -Wl,-rpath,$(prefix)/lib) \
	$(call package_flags,--libs) $(if $(wildcard $(LIBRARY_PREFIXES:%=%/include/iconv.h)),-liconv)

SANITIZE_FLAGS = $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all \
	-fno-omit-frame-pointer)
ALL_CPPFLAGS = -D_GNU_SOURCE -D_FILE_OFFSET_BITS=64 -DTIERFS_VERSION='"$(VERSION)"' -I. \
	$(PACKAGE_CFLAGS) $(CPPFLAGS)
ALL_CFLAGS = -std=c17 $(ALL_CPPFLAGS) -pthread -fPIC -fno-semantic-interposition \
	-fstack-protector-strong -Wall -Wextra $(if $(filter-out 0,$(WERROR)),-Werror) \
	$(SANITIZE_FLAGS) $(CFLAGS)
LINK = $(CC) $(SANITIZE_FLAGS) $(CFLAGS) -pthread -Wl,--as-needed,-z,relro,-z,now $(LDFLAGS)
LIBS = $(PACKAGE_LIBS) -lm

# For the targets that install packages and then start make again: it reads the libraries' flags
# only as it starts.
ALL_CORES = $(if $(filter -j%,$(MAKEFLAGS)),,-j$$(nproc))

# One short line a step; whole commands with V=1, and nothing with --silent.
say = $(if $(V)$(SILENT),,@printf '  %-5s %s\n' $1 $@;)

objects = $(patsubst %.c,$(BUILD)/%.o,$(wildcard $(addsuffix /*.c,$1)))
archives = $(patsubst %,$(BUILD)/layers/%.a,$1)

# A layer is a static archive, so a program links only what it uses, and only from the layers
# named for it. They are listed from the top down, which is the way dependencies point.
DAEMON_LAYERS := fs cache backends util
TIERCTL_LAYERS := tierctl client backends util
ALL_LAYERS := fs cache tierctl client backends util
folder_tierctl := tools/tierctl

.PHONY: all clean help install uninstall FORCE

all: $(BUILD)/tierfs $(BUILD)/tierctl

$(BUILD)/tierfs: $(BUILD)/fs/main.o $(call archives,$(DAEMON_LAYERS))
	$(call say,LINK) $(LINK) -o $@ $(filter %.o,$^) $(filter %.a,$^) $(LIBS)

$(BUILD)/tierctl: $(BUILD)/tools/tierctl/main.o $(call archives,$(TIERCTL_LAYERS))
	$(call say,LINK) $(LINK) -o $@ $^ $(LIBS)

layer_folders = $(foreach top,$(or $(folder_$1),$1),$(top) $(top)/*)
layer_objects = $(filter-out %/main.o,$(call objects,$(call layer_folders,$1)))

$(call archives,$(ALL_LAYERS)): $(BUILD)/layers/%.a: $$(call layer_objects,$$*)
	@mkdir -p $(@D) && rm -f $@
	$(call say,AR) $(AR) qcs $@ $^

$(BUILD)/%.o: %.c $(BUILD)/flags
	@mkdir -p $(@D)
	$(call say,CC) $(CC) $(ALL_CFLAGS) -MMD -MP -c -o $@ $<

# Names any missing package before the compiler trips over it, and changes when the flags do.
BUILD_FLAGS := $(subst ','\'',$(CC) $(ALL_CFLAGS) $(LDFLAGS) $(LIBS))
$(BUILD)/flags: FORCE
	@CC='$(CC)' PKG_CONFIG='$(PKG_CONFIG)' tools/setup/packages --check build
	@mkdir -p $(@D)
	@printf '%s\n' '$(BUILD_FLAGS)' | cmp -s - $@ || printf '%s\n' '$(BUILD_FLAGS)' >$@

clean:
	rm -rf --one-file-system $(BUILD)

define HELP
make            builds $(BUILD)/tierfs, $(BUILD)/tierctl and libtierfs; installs nothing
make run        installs missing packages, builds, tries all three tiers, and leaves a mount
make run-fleet  starts MinIO, Valkey and three mounts, and reads one's block on the others
make test       installs what the tests need and runs them; `make check` only runs them
make check-NAME runs tests/NAME alone; ARGS='--filter suite/test' goes to Criterion
make check-matrix  other libraries, Linux 6.1 and arm64; check-matrix-LEG runs one leg
make test-servers  real inference servers on a CPU; test-llama runs the smallest
make first-token   times the first token of llama-server from each tier
make soak       the long versions of the randomised tests
make fuzz       every libFuzzer target, for FUZZ_SECONDS each
make lint       formatting, static analysis and man pages; `make format` fixes the first
make install    and uninstall, with PREFIX and DESTDIR; `make deb` builds a package

Variables: BUILD=folder  SANITIZE=address,undefined|thread  WERROR=1  V=1  CC  CFLAGS  LDFLAGS
           LIBRARIES=prefix, such as a conda environment, to build against
endef

help:
	@: $(info $(HELP))

include mk/test.mk
-include $(filter-out mk/test.mk,$(wildcard mk/*.mk))
-include $(wildcard $(BUILD)/*/*.d $(BUILD)/obj/*/*/*.d $(BUILD)/*/*/*.d \
	$(BUILD)/obj/*/*/*/*.d)
