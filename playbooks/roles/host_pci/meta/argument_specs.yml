---
argument_specs:
  main:
    short_description: Set the IOMMU mode and turn ACS off, on request
    description: The role glm_server describes and defaults the inventory's variables.
    options:
      glm_server_iommu:
        type: str
        required: true
      glm_server_disable_acs:
        type: bool
        required: true
