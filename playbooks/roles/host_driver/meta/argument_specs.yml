---
argument_specs:
  main:
    short_description: Install NVIDIA's open kernel modules
    description: The role glm_server describes and defaults the inventory's variables.
    options:
      glm_server_driver_version:
        type: str
        required: true
      glm_server_power_limit_watts:
        type: int
        required: true
