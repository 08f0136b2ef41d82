# The libraries, the kernel and the architecture that docs/install.md claims. Each leg builds in a
# folder of its own, sends files through all three tiers, and runs its lines of smoke.list.

MATRIX_LEGS := newest oldest linux-6.1 arm64
MATRIX := $(BUILD)/matrix

# The bounds keep the solver from settling for less than the docs claim. conda-forge's libcurl holds
# OpenSSL back, so the newest OpenSSL has an environment of its own. The linker warns of the two
# libcryptos, which their symbol versions keep apart.
NEWEST := 'libsqlite>=3.54' 'libfuse3>=3.18' 'libcurl>=8.23' 'liburing>=2.14' 'libhiredis>=1.3'
NEWEST_OPENSSL := 'openssl>=4.0'
# Debian 12's liburing is older than any on conda-forge.
OLDEST := sqlite=3.34 libfuse=3.10 libcurl=7.76 openssl=1.1.1
ARM64_PACKAGES := libc6-dev libcriterion-dev \
	$(shell awk '$$1 == "build" && $$2 ~ /^library:/ { print $$3 }' tools/setup/packages.list)

smoke_programs = $(shell tools/matrix/smoke --programs $1)

.PHONY: check-matrix matrix-tools $(MATRIX_LEGS:%=check-matrix-%) $(MATRIX_LEGS:%=matrix-tools-%) \
	$(MATRIX_LEGS:%=matrix-build-%) matrix-common-tools matrix-leg

# The legs take turns, as each of them fills two cores.
check-matrix:
	@failed=; for leg in $(MATRIX_LEGS); do \
		began=$$(date +%s); \
		$(MAKE) check-matrix-$$leg || failed="$$failed $$leg"; \
		echo "  LEG   $$leg took $$(($$(date +%s) - began)) s"; \
	done; [ -z "$$failed" ] || { echo "matrix: failed:$$failed" >&2; exit 1; }

matrix-tools: $(MATRIX_LEGS:%=matrix-tools-%)
$(MATRIX_LEGS:%=check-matrix-%): check-matrix-%: matrix-build-%
$(MATRIX_LEGS:%=matrix-build-%): matrix-build-%: matrix-tools-%
$(MATRIX_LEGS:%=matrix-tools-%): matrix-common-tools

matrix-common-tools:
	@tools/setup/packages build test
	@tools/setup/conda-server $(TOOLS) minio
	@tools/setup/conda-server $(TOOLS) valkey-server

# A leg's checks, for a make that was given the leg's variables.
matrix-leg:
	@echo '  TEST  cp and dd through every tier'
	@$(TEST_ENV) $(if $(EMULATOR),EMULATOR=$(EMULATOR)) tools/setup/try-tiers --strict $(BUILD)
	@$(TEST_ENV) tools/matrix/smoke $(BUILD) $(LEG) $(ARGS)

# This leg also stands for clang.
newest_variables = BUILD=$(MATRIX)/newest CC=clang CFLAGS=-O0 TESTS='$(call smoke_programs,newest)' \
	LIBRARIES='$(TOOLS)/newest-openssl $(TOOLS)/newest'

matrix-tools-newest:
	@tools/setup/packages clang
	@tools/setup/conda-install $(TOOLS)/newest $(NEWEST)
	@tools/setup/conda-install $(TOOLS)/newest-openssl $(NEWEST_OPENSSL)

matrix-build-newest:
	@$(MAKE) $(ALL_CORES) --silent $(newest_variables) test-programs

check-matrix-newest:
	@echo '  LEG   newest'
	@tools/matrix/loads $(MATRIX)/newest $(TOOLS)/newest sqlite3 fuse3 libcurl liburing hiredis
	@tools/matrix/loads $(MATRIX)/newest $(TOOLS)/newest-openssl libcrypto
	@$(MAKE) $(newest_variables) LEG=newest matrix-leg

oldest_variables = BUILD=$(MATRIX)/oldest CFLAGS=-O0 TESTS='$(call smoke_programs,oldest)' \
	LIBRARIES=$(TOOLS)/oldest

matrix-tools-oldest:
	@tools/setup/conda-install $(TOOLS)/oldest $(OLDEST)

matrix-build-oldest:
	@$(MAKE) $(ALL_CORES) --silent $(oldest_variables) test-programs

check-matrix-oldest:
	@echo '  LEG   oldest'
	@tools/matrix/loads $(MATRIX)/oldest $(TOOLS)/oldest sqlite3 fuse3 libcurl libcrypto
	@$(MAKE) $(oldest_variables) LEG=oldest matrix-leg
	@echo '  TEST  the ordinary build on that libcurl, as when the .deb goes to an older machine'
	@$(MAKE) $(ALL_CORES) --silent all
	@said=$$($(TEST_ENV) LD_PRELOAD=$(TOOLS)/oldest/lib/libcurl.so.4 \
		tools/setup/try-tiers --strict $(BUILD) 2>&1) || { echo "$$said" >&2; exit 1; }

# The guest runs the ordinary build, on this machine's libraries.
guest_programs = $(call smoke_programs,guest-root guest-user)

matrix-tools-linux-6.1:
	@tools/setup/packages guest
	@tools/setup/debian-unpack $(TOOLS)/guest amd64 linux-image-amd64 busybox-static
	@[ -e $(TOOLS)/guest/boot/vmlinuz-6.1.* ] || { echo "matrix: the guest needs Linux 6.1," \
		"which only Debian 12's apt sources give" >&2; exit 1; }

matrix-build-linux-6.1:
	@$(MAKE) $(ALL_CORES) --silent TESTS='$(guest_programs)' test-programs

check-matrix-linux-6.1:
	@echo '  LEG   linux-6.1'
	@$(TEST_ENV) tools/matrix/boot-guest $(TOOLS)/guest $(BUILD) \
		'$(or $(GUEST_COMMAND),tools/matrix/guest-checks $(ARGS))' $(guest_programs)

# This is no leg, as Debian keeps no kernel that is new enough for long, so it cannot be pinned.
LATEST_KERNEL := $(foreach part,base binary modules,'?name(^linux-$(part)-[0-9][^-]*-amd64$$)')
large_programs = $(call smoke_programs,request-sizes large-requests)

.PHONY: check-large-requests
check-large-requests: matrix-common-tools
	@tools/setup/packages guest
	@tools/setup/debian-unpack --suite testing $(TOOLS)/guest-latest amd64 $(LATEST_KERNEL) busybox-static
	@$(MAKE) $(ALL_CORES) --silent TESTS='$(large_programs)' test-programs
	@$(TEST_ENV) tools/matrix/boot-guest $(TOOLS)/guest-latest $(BUILD) \
		'$(or $(GUEST_COMMAND),tools/matrix/guest-large-requests $(ARGS))' $(large_programs)

ARM64_ROOT := $(TOOLS)/arm64
ARM64_LIBDIRS := $(ARM64_ROOT)/usr/lib/aarch64-linux-gnu:$(ARM64_ROOT)/lib/aarch64-linux-gnu
arm64_variables = BUILD=$(MATRIX)/arm64 TESTS='$(call smoke_programs,arm64)' \
	CC=aarch64-linux-gnu-gcc AR=aarch64-linux-gnu-ar CFLAGS='-O2 --sysroot=$(ARM64_ROOT)' \
	LDFLAGS=-Wl,-rpath-link,$(ARM64_LIBDIRS) EMULATOR=qemu-aarch64
ARM64_ENV = PKG_CONFIG_SYSROOT_DIR=$(ARM64_ROOT) PKG_CONFIG_PATH= QEMU_LD_PREFIX=$(ARM64_ROOT) \
	PKG_CONFIG_LIBDIR=$(ARM64_ROOT)/usr/lib/aarch64-linux-gnu/pkgconfig:$(ARM64_ROOT)/usr/share/pkgconfig

matrix-tools-arm64:
	@tools/setup/packages arm64
	@tools/setup/debian-unpack --with-dependencies $(ARM64_ROOT) arm64 $(ARM64_PACKAGES)

matrix-build-arm64:
	@$(ARM64_ENV) $(MAKE) $(ALL_CORES) --silent $(arm64_variables) test-programs

check-matrix-arm64:
	@echo '  LEG   arm64'
	@$(ARM64_ENV) $(MAKE) $(arm64_variables) LEG=arm64 matrix-leg
