---
argument_specs:
  main:
    short_description: Turn HMM off, and tune peer-to-peer traffic on request
    description: The role glm_server describes and defaults the inventory's variables.
    options:
      glm_server_iommu:
        type: str
        required: true
      glm_server_disable_acs:
        type: bool
        required: true
      glm_server_force_p2p:
        type: bool
        required: true
