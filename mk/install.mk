# Installing, packaging and trying out the programs.

UNITDIR ?= $(PREFIX)/lib/systemd/system
COMPLETIONDIR ?= $(DATADIR)/bash-completion/completions
DOCDIR ?= $(DATADIR)/doc/tierfs
MOUNT ?= $(HOME)/tierfs-mount

MAN_PAGES := $(notdir $(wildcard man/*.[1-8]))
DOCUMENTS := LICENSE $(wildcard README.md docs/*)
man_path = $(DESTDIR)$(MANDIR)/man$(subst .,,$(suffix $1))/$1

.PHONY: install-programs uninstall-programs deb run check-packaging

install: install-programs
uninstall: uninstall-programs

install-programs: all
	install -D -m 755 -t '$(DESTDIR)$(BINDIR)' $(BUILD)/tierfs $(BUILD)/tierctl
	install -D -m 644 tools/tierctl/tierctl.bash '$(DESTDIR)$(COMPLETIONDIR)/tierctl'
	ln -sf tierctl '$(DESTDIR)$(COMPLETIONDIR)/tierfs'
	sed 's|@BINDIR@|$(BINDIR)|' tools/packaging/tierfs@.service.in | \
		install -D -m 644 /dev/stdin '$(DESTDIR)$(UNITDIR)/tierfs@.service'
	@$(foreach page,$(MAN_PAGES),install -D -m 644 man/$(page) '$(call man_path,$(page))' &&) true
	@$(foreach file,$(DOCUMENTS),install -D -m 644 $(file) '$(DESTDIR)$(DOCDIR)/$(file)' &&) true

uninstall-programs:
	rm -f '$(DESTDIR)$(BINDIR)/tierfs' '$(DESTDIR)$(BINDIR)/tierctl' \
		'$(DESTDIR)$(COMPLETIONDIR)/tierctl' '$(DESTDIR)$(COMPLETIONDIR)/tierfs' \
		'$(DESTDIR)$(UNITDIR)/tierfs@.service'
	@rm -f $(foreach page,$(MAN_PAGES),'$(call man_path,$(page))') \
		$(foreach file,$(DOCUMENTS),'$(DESTDIR)$(DOCDIR)/$(file)')
	@rmdir '$(DESTDIR)$(DOCDIR)/docs' '$(DESTDIR)$(DOCDIR)' 2>/dev/null || true

deb:
	@tools/setup/packages build deb
	@rm -rf $(BUILD)/deb
	@$(MAKE) $(ALL_CORES) --silent install DESTDIR=$(abspath $(BUILD))/deb/debian/tierfs PREFIX=/usr \
		LIBDIR=/usr/lib/$$(dpkg-architecture -qDEB_HOST_MULTIARCH)
	@tools/packaging/make-deb $(BUILD)/deb $(VERSION) $(BUILD)

run:
	@tools/setup/packages build run
	@$(MAKE) $(ALL_CORES) all
	@tools/setup/conda-server $(TOOLS) minio || true
	@PATH="$$PATH:$(TOOLS)/bin" tools/setup/try-tiers $(BUILD)
	@tools/setup/try-out $(BUILD) '$(MOUNT)'

check-packaging: deb
	@MAKE='$(MAKE)' tools/packaging/check $(BUILD) $(VERSION)
	@tools/packaging/check-containers $(BUILD)
