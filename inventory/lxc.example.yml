---
# A Debian or Ubuntu host; the server runs in a plain LXC guest. Copy this to inventory/hosts.yml.
# playbooks/roles/glm_server/meta/argument_specs.yml describes every variable.
glm_servers:
  hosts:
    gpu-host:
      ansible_host: 192.0.2.2
      ansible_user: admin  # root, or a user whose sudo needs no password
      glm_server_platform: lxc

      # A local model lies below glm_server_models_dir, and is readable by all.
      glm_server_models_dir: /srv/glm-models
      glm_server_model: /srv/glm-models/GLM-5.2-UD-Q4_K_XL

      # The default, lxcbr0, is reachable from the host alone. Name a bridge on your network.
      glm_server_guest_bridge: br0
      glm_server_guest_address: dhcp
      # glm_server_guest_image: debian/bookworm  # Ubuntu 24.04, by default
      # glm_server_allow_reboot: true
