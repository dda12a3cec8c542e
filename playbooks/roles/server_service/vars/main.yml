---
__server_service_files:
  /etc/systemd/system/glm-server.service: "0644"
  /etc/systemd/system/glm-server-alert.service: "0644"
  /etc/glm-server/alert: "0700"
  /etc/glm-server/forgive: "0700"
__server_service_secrets: >-
  {{ ['--api-key-file=/etc/glm-server/api-key', '--extra-key-file=/etc/glm-server/keys']
     + (['--tls-cert=/etc/glm-server/tls.crt', '--tls-key=/etc/glm-server/tls.key'] if __glm_server.tls_cert else []) }}
# Readable before it is in place, since a running server follows the file.
__server_service_make_key: >-
  umask 027 && python3 -c 'import secrets; print(secrets.token_hex(24))' >key.new
  && chgrp glm-server key.new && mv key.new api-key
__server_service_scheme: "{{ 'https' if __glm_server.tls_cert else 'http' }}"
__server_service_url: >-
  {{ __server_service_scheme }}://{{ {'0.0.0.0': '127.0.0.1', '::': '[::1]'}[__glm_server.host]
            | default('[%s]' % __glm_server.host if ':' in __glm_server.host else __glm_server.host) }}:{{ __glm_server.port }}
__server_service_ask:
  - "{{ __server_environment_release }}/glm-server"
  - check
  - "{{ __server_service_url }}"
  - --quick
  - --insecure  # it asks its own machine, by an address that the certificate may not name
  - --api-key-file=/etc/glm-server/api-key
__server_service_as_its_user: [runuser, -u, glm-server, --, "{{ __server_environment_release }}/glm-server"]
__server_service_arguments: "{{ __server_model_words + __server_service_secrets + __glm_server_serve_arguments }}"
__server_service_pass: >-
  {{ __server_environment_release }}/passed-{{ __glm_server_host.loaded_version }}-{{
     ([__server_service_miniature.stdout, __glm_server_env | dictsort] | to_json | hash('sha256'))[:12] }}
__server_service_address: "{{ __server_service_addresses.stdout.split() | first if __glm_server.host == '0.0.0.0' else __glm_server.host }}"
