#!/bin/sh
# previous.sh ROOT. Prints the good generation, then the one that was good before it.
set -eu
cd "$1"
readlink -e good || exit 0
# The first release made no link. It kept the older generation, and any failed ones are newer.
readlink -e previous || find "$1/generations" -type f ! -newer "$(readlink good)" ! -samefile "$(readlink good)" | head -1
