---
# Each is described in ../meta/argument_specs.yml.
glm_server_device: cuda
glm_server_model: ''
glm_server_models_dir: /srv/glm-models
glm_server_hf_token: ''
glm_server_arguments: []
glm_server_env:
  NCCL_P2P_LEVEL: SYS
  NCCL_IB_DISABLE: '1'
  NCCL_MIN_NCHANNELS: '8'
glm_server_install_env: {}
glm_server_host: 0.0.0.0
glm_server_port: 30000
glm_server_cluster_interface: ''
glm_server_api_key: ''
glm_server_alert_command: []
glm_server_check_gpus: true
glm_server_allow_reboot: false
glm_server_driver_version: 595.71.05
glm_server_driver_repository: https://developer.download.nvidia.com/compute/cuda/repos
glm_server_driver_packages: []
glm_server_guest_driver_packages: []
glm_server_power_limit_watts: 0
glm_server_iommu: keep
glm_server_disable_acs: false
glm_server_force_p2p: false
glm_server_gpus: []
glm_server_guest_id: 500
glm_server_guest_name: glm-server
glm_server_guest_adopt: false
glm_server_guest_image: ''
glm_server_guest_bridge: '{{ ''vmbr0'' if glm_server_platform == ''proxmox'' else ''lxcbr0'' }}'
glm_server_guest_address: dhcp
glm_server_guest_gateway: ''
glm_server_guest_dns: ''
glm_server_guest_storage: local-lvm
glm_server_guest_disk_gib: 64
glm_server_guest_memory_gib: 0
glm_server_guest_memlock: unlimited
