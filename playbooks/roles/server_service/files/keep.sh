#!/bin/sh
# keep.sh ROOT GENERATION. Marks it as good, and deletes what neither it nor the last good one uses.
set -eu
cd "$1"
kept="$2 $(readlink good || true)"
ln -sfn "$2" good.new
mv -T good.new good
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
