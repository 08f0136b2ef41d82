# libtierfs, and the tests of the Python package. pip builds its own copy: see setup.py.

# It changes only when a program built against the old header would break.
CLIENT_SONAME := libtierfs.so.1
CLIENT_LIBRARY := $(CLIENT_SONAME).$(VERSION)
# Under clang, a sanitizer's runtime comes with the program, so a library has symbols left over.
CLIENT_LDFLAGS = -shared -Wl,-soname,$(CLIENT_SONAME),--version-script,client/libtierfs.map \
	-Wl,-z,nodelete $(if $(SANITIZE),,-z defs)

.PHONY: check-python install-client uninstall-client

all: $(BUILD)/libtierfs.so

$(BUILD)/$(CLIENT_LIBRARY): $(call objects,client) $(call archives,util) client/libtierfs.map
	$(call say,LINK) $(LINK) $(CLIENT_LDFLAGS) -o $@ $(filter %.o %.a,$^)

$(BUILD)/libtierfs.so: $(BUILD)/$(CLIENT_LIBRARY)
	@ln -sf $(CLIENT_LIBRARY) $(BUILD)/$(CLIENT_SONAME)
	@ln -sf $(CLIENT_SONAME) $@

# Python cannot load a sanitized library, so that run leaves the library to tests/client.
check: $(if $(SANITIZE),,check-python)

check-python: all
	@echo '  TEST  python'
	@$(TEST_ENV) $(PYTHON) -m pytest -q tests/python $(ARGS)

install: install-client
install-client: $(BUILD)/libtierfs.so
	install -D -m 644 client/tierfs.h '$(DESTDIR)$(INCLUDEDIR)/tierfs.h'
	install -D -m 644 $(BUILD)/$(CLIENT_LIBRARY) '$(DESTDIR)$(LIBDIR)/$(CLIENT_LIBRARY)'
	ln -sf $(CLIENT_LIBRARY) '$(DESTDIR)$(LIBDIR)/$(CLIENT_SONAME)'
	ln -sf $(CLIENT_SONAME) '$(DESTDIR)$(LIBDIR)/libtierfs.so'
	sed -e 's|@LIBDIR@|$(LIBDIR)|' -e 's|@INCLUDEDIR@|$(INCLUDEDIR)|' \
		-e 's|@VERSION@|$(VERSION)|' client/tierfs.pc.in >$(BUILD)/tierfs.pc
	install -D -m 644 $(BUILD)/tierfs.pc '$(DESTDIR)$(LIBDIR)/pkgconfig/tierfs.pc'

uninstall: uninstall-client
uninstall-client:
	rm -f '$(DESTDIR)$(INCLUDEDIR)/tierfs.h' $(patsubst %,'$(DESTDIR)$(LIBDIR)/%', \
		$(CLIENT_LIBRARY) $(CLIENT_SONAME) libtierfs.so pkgconfig/tierfs.pc)
