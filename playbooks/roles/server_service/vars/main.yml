---
__server_service_files:
  /etc/systemd/system/glm-server.service: "0644"
  /etc/systemd/system/glm-server-alert.service: "0644"
  /etc/glm-server/alert: "0700"
  /etc/glm-server/forgive: "0700"
__server_service_url: >-
  http://{{ {'0.0.0.0': '127.0.0.1', '::': '[::1]'}[glm_server_host]
            | default('[%s]' % glm_server_host if ':' in glm_server_host else glm_server_host) }}:{{ glm_server_port }}
__server_service_ask:
  - "{{ __server_environment_release }}/glm-server"
  - check
  - "{{ __server_service_url }}"
  - --quick
  - --api-key-file=/etc/glm-server/api-key
# Those that selftest can try.
__server_service_options: >-
  {{ glm_server_arguments | map('string') | map('split', '=') | map('first') | select('in', ['--mtp', '--ram-cache']) | list
     + (['--expert-ram=1GiB'] if glm_server_arguments | map('string') | select('match', '--expert-ram') | list else []) }}
__server_service_pass: >-
  {{ __server_environment_release }}/passed-{{ __glm_server_host.loaded_version }}{{ __server_service_options | join }}
