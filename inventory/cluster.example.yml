---
# One server on several hosts; its API is on the first. Copy this to inventory/hosts.yml.
# playbooks/roles/glm_server/meta/argument_specs.yml describes every variable.
glm_servers:
  hosts:
    gpu-a:
      ansible_host: 192.0.2.2
    gpu-b:
      ansible_host: 192.0.2.3
  vars:
    ansible_user: admin
    glm_server_platform: metal
    glm_server_model: unsloth/GLM-5.2-GGUF:UD-IQ2_XXS
    # Its network must be private: whoever reaches the internal ports can run code on the hosts.
    glm_server_cluster_interface: eth1
