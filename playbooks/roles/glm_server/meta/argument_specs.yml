---
argument_specs:
  main:
    short_description: Every variable that an inventory may set
    options:
      glm_server_platform:
        description: proxmox or lxc for a guest on such a host; metal for none.
        type: str
        required: true
        choices:
          - proxmox
          - lxc
          - metal
      glm_server_device:
        description: cpu skips the GPU roles.
        type: str
        choices:
          - cuda
          - cpu
      glm_server_model:
        description: owner/repo[:QUANT], a link, or a path below glm_server_models_dir. Empty serves the demo.
        type: str
      glm_server_models_dir:
        description: On the host, and at the same path in the guest. Downloads go to its folder pulled.
        type: path
      glm_server_hf_token:
        description: For a gated or private repository.
        type: str
      glm_server_arguments:
        description: More arguments for `glm-server serve`, one word each.
        type: list
        elements: raw
      glm_server_env:
        description: Added to the service's environment, which has three NCCL settings. null removes one.
        type: dict
      glm_server_install_env:
        description: The environment of installs and downloads, such as a proxy or a mirror.
        type: dict
      glm_server_host:
        description: The address to listen on.
        type: str
      glm_server_port:
        description: The port to listen on.
        type: int
      glm_server_cluster_interface:
        description: >-
          Makes all hosts of the inventory one server, whose API is on the first. Internal ports open on this
          interface alone; with a guest, it is the guest's.
        type: str
      glm_server_api_key:
        description: Empty makes one, and keeps it in /etc/glm-server/api-key.
        type: str
      glm_server_keys:
        description: More API keys, each under its holder's name. A change needs no restart.
        type: dict
      glm_server_admin_key:
        description: Opens every route, and shows everyone's usage on the page.
        type: str
      glm_server_metrics_key:
        description: Opens only /metrics, for a scraper.
        type: str
      glm_server_tls_cert:
        description: A PEM certificate with its chain, on your own machine. The server then speaks HTTPS.
        type: str
      glm_server_tls_key:
        description: That certificate's private key, on your own machine.
        type: str
      glm_server_alert_command:
        description: A program and its arguments, run as root when systemd gives up on the service.
        type: list
        elements: str
      glm_server_check_gpus:
        description: Run `doctor` and `selftest` before a release first starts.
        type: bool
      glm_server_allow_reboot:
        description: Reboot the host when the driver needs it.
        type: bool
      glm_server_proxmox_no_subscription:
        description: Add Proxmox's pve-no-subscription repository, if no other offers the kernel's headers.
        type: bool
      glm_server_proxmox_repository:
        description: That repository's address, or a mirror's.
        type: str
      glm_server_driver_version:
        description: Setting it moves the host, then the guest. Left out, a host keeps the version that it has.
        type: str
      glm_server_driver_repository:
        description: NVIDIA's repositories, or a mirror.
        type: str
      glm_server_driver_packages:
        description: Replaces the names of the host's driver packages.
        type: list
        elements: str
      glm_server_guest_driver_packages:
        description: Likewise the guest's.
        type: list
        elements: str
      glm_server_power_limit_watts:
        description: For each card; 0 sets none.
        type: int
      glm_server_iommu:
        description: pt or off changes the kernel's command line. off ends passthrough to VMs.
        type: str
        choices:
          - keep
          - pt
          - 'off'
      glm_server_disable_acs:
        description: Turn ACS off above the cards at each boot. It weakens isolation between VMs.
        type: bool
      glm_server_force_p2p:
        description: Load the driver with its ForceP2P options, for cards attached straight to the CPU.
        type: bool
      glm_server_gpus:
        description: The N of each /dev/nvidiaN to pass to the guest. Empty passes all.
        type: list
        elements: int
      glm_server_guest_id:
        description: On Proxmox.
        type: int
      glm_server_guest_name:
        description: Its host name; on plain LXC also the container's name.
        type: str
      glm_server_guest_adopt:
        description: Install into a container that the playbook did not create.
        type: bool
      glm_server_guest_image:
        description: A pveam template or a volume; on plain LXC, DISTRIBUTION/RELEASE or a tarball's path. Empty
          is Ubuntu 24.04.
        type: str
      glm_server_guest_bridge:
        description: The host's bridge.
        type: str
      glm_server_guest_address:
        description: dhcp, or an address with its prefix length.
        type: str
      glm_server_guest_gateway:
        description: With a fixed address.
        type: str
      glm_server_guest_dns:
        description: With a fixed address; Proxmox defaults to the host's.
        type: str
      glm_server_guest_storage:
        description: On Proxmox, where the root disk goes.
        type: str
      glm_server_guest_disk_gib:
        description: On Proxmox, the root disk. It can grow, and never shrinks.
        type: int
      glm_server_guest_memory_gib:
        description: 0 is no limit on plain LXC. On Proxmox it is 90% of the host's, or more if --expert-ram and --ram-cache need it.
        type: int
      glm_server_guest_memlock:
        description: The guest's limit on locked memory, in bytes. NCCL and the loader pin memory.
        type: str
