#!/bin/sh
# build.sh ROOT VENV RELEASE. Each part is marked last, so that an interrupted one is made again.
set -eu
umask 022
root=$1 venv=$2 release=$3
export UV_PYTHON_INSTALL_DIR="$root/python" UV_CACHE_DIR="${UV_CACHE_DIR:-$root/cache}"
mkdir -p "$root"
exec 9>"$root/lock"
flock 9 # a run that was killed may have left its build running
[ ! -e "$release/glm-server" ] || exit 0

uv=$root/uv/bin/uv
if [ "$("$uv" --version 2>/dev/null | cut -d' ' -f2)" != 0.13.15 ]; then
    python3 -m venv --clear "$root/uv"
    "$root/uv/bin/pip" install --quiet uv==0.13.15
fi

rm -rf "$release"
mkdir -p "$release/source"
tar -xmf /var/cache/glm-server.tar -C "$release/source"
if [ ! -e "$venv/built" ]; then
    rm -rf "$venv"
    "$uv" venv --quiet --no-project --python '>=3.11,<3.13' "$venv"
    "$uv" pip sync --quiet --python "$venv" --require-hashes --compile-bytecode \
        "$release/source/requirements.lock"
    touch "$venv/built"
fi
"$uv" pip install --quiet --python "$venv" --no-deps --target "$release/site" "$release/source"
rm -r "$release/source"
ln -s "$venv" "$release/environment"

cat >"$release/staged" <<SCRIPT
#!/bin/sh
PYTHONPATH=$release/site exec $venv/bin/python -P -m glm_server "\$@"
SCRIPT
chmod 755 "$release/staged"
"$release/staged" patch apply
sync -f "$release"
mv "$release/staged" "$release/glm-server"
