---
argument_specs:
  main:
    short_description: Give the guest the libraries of the host's driver
    description: The role glm_server describes and defaults the inventory's variables.
    options:
      glm_server_guest_driver_packages:
        type: list
        required: true
