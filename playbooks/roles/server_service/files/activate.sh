#!/bin/sh
# activate.sh ROOT GENERATION. Returns once it serves; else prints why not.
set -eu
ln -sfn "$2" "$1/current.new"
mv -T "$1/current.new" "$1/current"
systemctl daemon-reload
systemctl enable --quiet glm-server.service
systemctl reset-failed glm-server.service 2>/dev/null || true
systemctl restart glm-server.service 2>/dev/null && exit 0
systemctl show --value --property=StatusText glm-server.service
journalctl --unit=glm-server.service --lines=25 --output=cat --no-pager
exit 1
