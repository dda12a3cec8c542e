#!/bin/sh
# keep.sh ROOT GENERATION. Marks it as good, and deletes what neither it nor the last good one uses.
set -eu
cd "$1"
link() { ln -sfn "$1" "$2.new" && mv -T "$2.new" "$2"; }
kept="$2 $(readlink good || true)"
[ ! -e good ] || link "$(readlink good)" previous
link "$(grep -om1 "$1/releases/[0-9a-f]*" "$2")" release
link "$2" good
for release in $(grep -sho "$1/releases/[0-9a-f]*" $kept); do
    kept="$kept $release $(readlink "$release/environment")"
done
for path in "$1"/generations/* "$1"/releases/* "$1"/environments/*; do
    case " $kept " in
    *" $path "*) ;;
    *) rm -rf "$path/built" "$path/glm-server" "$path" ;;
    esac
done
rm -rf cache # its files live on as the environments' hard links
