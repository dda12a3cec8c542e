---
argument_specs:
  main:
    short_description: Install packages, also after an interrupted run or in check mode
    options:
      common_apt_packages:
        type: list
        required: true
