"""`python -m glm_server.kernels.selfcheck`."""

from glm_server.kernels.tools.selfcheck import main

if __name__ == "__main__":
    raise SystemExit(main())
