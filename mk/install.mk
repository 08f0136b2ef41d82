# Installing, packaging and trying out the programs.

UNITDIR ?= $(PREFIX)/lib/systemd/system
COMPLETIONDIR ?= $(DATADIR)/bash-completion/completions
DOCDIR ?= $(DATADIR)/doc/tierfs
MOUNT ?= $(HOME)/tierfs-mount

MAN_PAGES := $(notdir $(wildcard man/*.[1-8]))
# What the docs link to is installed with them, at the same relative path.
LINKED_FILES = $(shell grep -oh '].[.][.]/[[:alnum:]_./-]*' docs/*.md | cut -c6-)
DOCUMENTS = $(sort LICENSE README.md CONTRIBUTING.md $(wildcard docs/* examples/*.py) $(LINKED_FILES))
PROGRAMS := $(BUILD)/tierfs $(BUILD)/tierctl tools/packaging/with-tierfs
man_path = $(DESTDIR)$(MANDIR)/man$(subst .,,$(suffix $1))/$1

.PHONY: install-programs uninstall-programs deb run check-packaging

install: install-programs
uninstall: uninstall-programs

install-programs: all
	install -D -m 755 -t '$(DESTDIR)$(BINDIR)' $(PROGRAMS)
	install -D -m 644 tools/tierctl/tierctl.bash '$(DESTDIR)$(COMPLETIONDIR)/tierctl'
	ln -sf tierctl '$(DESTDIR)$(COMPLETIONDIR)/tierfs'
	sed 's|@BINDIR@|$(BINDIR)|' tools/packaging/tierfs@.service.in | \
		install -D -m 644 /dev/stdin '$(DESTDIR)$(UNITDIR)/tierfs@.service'
	@$(foreach page,$(MAN_PAGES),install -D -m 644 man/$(page) '$(call man_path,$(page))' &&) true
	@$(foreach file,$(DOCUMENTS),install -D -m 644 $(file) '$(DESTDIR)$(DOCDIR)/$(file)' &&) true

uninstall-programs:
	rm -f $(foreach program,$(notdir $(PROGRAMS)),'$(DESTDIR)$(BINDIR)/$(program)') \
		'$(DESTDIR)$(COMPLETIONDIR)/tierctl' '$(DESTDIR)$(COMPLETIONDIR)/tierfs' \
		'$(DESTDIR)$(UNITDIR)/tierfs@.service'
	@rm -f $(foreach page,$(MAN_PAGES),'$(call man_path,$(page))') \
		$(foreach file,$(DOCUMENTS),'$(DESTDIR)$(DOCDIR)/$(file)')
	@[ ! -d '$(DESTDIR)$(DOCDIR)' ] || find '$(DESTDIR)$(DOCDIR)' -type d -empty -delete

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
	@MAKE='$(MAKE)' PYTHON='$(PYTHON)' tools/packaging/check $(BUILD) $(VERSION)
	@tools/packaging/check-containers $(BUILD)
