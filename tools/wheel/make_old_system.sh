#!/usr/bin/env bash
# make_old_system.sh LIBRARIES PYTHON ARCHIVE: makes the archive of a root file system that is as old
# as the wheel allows. LIBRARIES is a conda environment with the sysroot, which is AlmaLinux 8's
# glibc, and with GCC's runtime and zlib. PYTHON is one with a Python. The system has nothing else.
set -euo pipefail

libraries=$1 python=$2
system=$(mktemp -d)
trap 'rm -rf "$system"' EXIT
mkdir -p "$system"/{opt,tmp,usr/bin}

cp -a "$libraries"/x86_64-conda-linux-gnu/sysroot/{etc,lib64} "$system/"
cp -a "$libraries"/lib/lib{gcc_s,stdc++,z}.so.* "$system/lib64/"

# A conda environment works only in the folder that it was made in.
mkdir -p "$system$python"
cp -a "$python/." "$system$python"
ln -s "$python/bin/python3" "$system/usr/bin/"
# This Python's own, newer runtime would hide the system's.
rm -f "$system$python"/lib/lib{gcc_s,stdc++}.so*

tar --create --file "$3" --directory "$system" .
