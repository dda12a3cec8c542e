#!/bin/sh
# activate.sh ROOT GENERATION. Returns once it serves; else prints why not, at its first failure.
set -eu
show() { systemctl show --value --property="$1" glm-server.service; }
systemctl daemon-reload
systemctl stop glm-server.service
ln -sfn "$2" "$1/current.new"
mv -T "$1/current.new" "$1/current"
systemctl enable --quiet glm-server.service
systemctl reset-failed glm-server.service 2>/dev/null || true
# With RestartMode=direct, a start that blocks would wait through every retry.
systemctl start --no-block glm-server.service
while [ -n "$(show Job)" ] && ! show SubState | grep -q auto-restart; do sleep 0.5; done
[ "$(show SubState)" != running ] || exit 0
show StatusText
journalctl --unit=glm-server.service --lines=25 --output=cat --no-pager
exit 1
