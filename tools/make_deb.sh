#!/usr/bin/env bash
# make_deb.sh PROGRAM FOLDER: packs the farstep command with deploy/debian/, and prints the path.
set -euo pipefail
umask 022

program=$(realpath "$1")
out=$(realpath -m "$2")
root=$(dirname "$(realpath "${BASH_SOURCE[0]}")")/..
files=$root/deploy/debian
version=$("$program" --version)
version=${version#farstep }

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

# dpkg's tools expect this layout.
tree=debian/farstep-server
docs=$tree/usr/share/doc/farstep-server
install -D --strip "$program" $tree/usr/bin/farstep
install -Dm644 "$files/farstep.service" -t $tree/lib/systemd/system
install -Dm644 "$files/server.toml" -t $tree/etc/farstep
install -Dm644 "$files/needrestart.conf" $tree/etc/needrestart/conf.d/farstep.conf
install -Dm644 "$root"/docs/*.md -t $docs
install -Dm644 "$root/deploy/README.md" "${docs}/deploy.md"
install -D "$files"/{postinst,prerm,postrm} -t $tree/DEBIAN
find $tree/etc -type f -printf '/etc/%P\n' | sort >$tree/DEBIAN/conffiles

cp "$files/control" debian/
date=$(date -uR -d "@${SOURCE_DATE_EPOCH:-$EPOCHSECONDS}")
cat >debian/changelog <<END
farstep ($version) unstable; urgency=medium

  * Version $version.

 -- $(sed -n 's/^Maintainer: //p' debian/control)  $date
END
gzip -9n <debian/changelog >$docs/changelog.gz
(cd $tree && find lib usr -type f -print0 | sort -z | xargs -0 md5sum >DEBIAN/md5sums)
dpkg-shlibdeps --warnings=0 $tree/usr/bin/farstep
dpkg-gencontrol -P$tree

mkdir -p "$out"
deb=$out/farstep-server_${version}_$(dpkg --print-architecture).deb
dpkg-deb --root-owner-group --build $tree "$deb" >/dev/null
echo "$deb"
