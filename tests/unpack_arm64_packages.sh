#!/bin/sh
# Unpacks the arm64 builds of some -dev packages and of their libraries into a folder. The system's own package lists
# and architectures stay as they are.
# Usage: unpack_arm64_packages.sh FOLDER PACKAGE...
set -eu
root=$1
shift
work=$root.partial
rm -rf "$work"
mkdir -p "$work/lists/partial" "$work/root"
cd "$work"
: >status
options="-o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User=$(id -un)
    -o Dir::State::Lists=$work/lists -o Dir::State::Status=$work/status -o Dir::Cache=$work"

apt-get -qq $options update
libraries=$(apt-cache $options depends "$@" | sed -n 's/^ *Depends: //p' | grep -Ev '^(libc6|<)') # not the C library, nor virtual packages
apt-get -qq $options download "$@" $libraries
for package in *.deb; do
    dpkg-deb --extract "$package" root
done
mv root "$root"
rm -rf "$work"
