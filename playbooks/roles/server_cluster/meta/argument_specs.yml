---
argument_specs:
  main:
    short_description: Tell each host of one server where the others are
    description: The role glm_server describes and defaults the inventory's variables.
    options:
      glm_server_cluster_interface:
        type: str
        required: true
