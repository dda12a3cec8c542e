---
# The version that the host has once this run is through.
__host_preflight_version: >-
  {{ __glm_server_driver_version if __glm_server_installs_driver else __glm_server_host.loaded_version or __glm_server_host.built.running }}
