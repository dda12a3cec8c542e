---
argument_specs:
  main:
    short_description: Load the driver with HMM off, and with its other module options
    description: The role glm_server describes and defaults the inventory's variables.
    options:
      glm_server_force_p2p:
        type: bool
        required: true
