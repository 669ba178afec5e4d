# Installing and packaging (docs/installing.md). Included by the Makefile.

VERSION := $(shell sed -n 's/.*QPACK_VERSION "\(.*\)"/\1/p' common/version.h)
SHARE = $(DESTDIR)$(PREFIX)/share
DOCUMENTS = $(PREFIX)/share/doc/qpack
NAMES := $(notdir $(PROGRAMS))

.PHONY: install uninstall dist deb

install: all
	install -D -t "$(DESTDIR)$(PREFIX)/bin" $(PROGRAMS)
	install -d "$(SHARE)/man/man1"
	set -e; umask 022; for name in $(NAMES); do \
	    $(BUILD)/bin/$$name --help | awk -v version=$(VERSION) -v documents="$(DOCUMENTS)" -f common/manual.awk \
	        >"$(SHARE)/man/man1/$$name.1"; \
	    install -D -m 644 common/completion.bash "$(SHARE)/bash-completion/completions/$$name"; \
	done
	install -D -m 644 -t "$(DESTDIR)$(DOCUMENTS)" README.md SPEC.md CHANGELOG.md
	for folder in docs examples; do install -D -m 644 -t "$(DESTDIR)$(DOCUMENTS)/$$folder" $$folder/* || exit; done

uninstall:
	for name in $(NAMES); do \
	    rm -f "$(DESTDIR)$(PREFIX)/bin/$$name" "$(SHARE)/man/man1/$$name.1" "$(SHARE)/bash-completion/completions/$$name"; \
	done
	rm -rf "$(DESTDIR)$(DOCUMENTS)"

dist:
	mkdir -p $(BUILD)
	git archive --prefix=qpack-$(VERSION)/ -o $(BUILD)/qpack-$(VERSION).tar.gz HEAD
	echo "Wrote $(BUILD)/qpack-$(VERSION).tar.gz, from the last commit."

DEB_MAINTAINER ?= qpack maintainers
DEB_ROOT := $(BUILD)/deb/root

# LAPACKE is opened on first need, so dpkg-shlibdeps cannot see it. It insists on a debian/control, and must find
# Debian's libgomp before that of a GCC from elsewhere.
deb: all
	$(call install_missing,dpkg-dev)
	rm -rf $(BUILD)/deb
	install -D /dev/null $(BUILD)/deb/debian/control
	install -d $(DEB_ROOT)/DEBIAN
	$(MAKE) install DESTDIR=$(abspath $(DEB_ROOT)) PREFIX=/usr
	strip $(DEB_ROOT)/usr/bin/*
	gzip -9n $(DEB_ROOT)/usr/share/man/man1/*
	linked=$$(cd $(BUILD)/deb && dpkg-shlibdeps -O --warnings=0 \
	    -l/usr/lib/$$(dpkg-architecture -qDEB_HOST_MULTIARCH 2>/dev/null) root/usr/bin/*) && printf '%s\n' \
	    'Package: qpack' 'Version: $(VERSION)' "Architecture: $$(dpkg --print-architecture)" \
	    'Maintainer: $(DEB_MAINTAINER)' 'Section: science' 'Priority: optional' \
	    "Installed-Size: $$(du -sk $(DEB_ROOT)/usr | cut -f1)" \
	    "Depends: $${linked#*=}, liblapacke, libopenblas0" \
	    'Description: quantize and run language models' \
	    ' qpack quantizes a Hugging Face checkpoint into one file, qinfo inspects that file,' \
	    ' and qrun generates text from it.' >$(DEB_ROOT)/DEBIAN/control
	dpkg-deb --root-owner-group --build $(DEB_ROOT) $(BUILD)
