from glm_server.cli.main import main

main()
