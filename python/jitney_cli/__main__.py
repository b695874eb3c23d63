from jitney_cli.main import main

main()
