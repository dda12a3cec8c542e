---
argument_specs:
  main:
    short_description: Refuse a host or an inventory that cannot work, before any change
    description: The role glm_server describes and defaults the inventory's variables.
    options:
      glm_server_platform:
        type: str
        required: true
      glm_server_models_dir:
        type: path
        required: true
