from kvtier_tools.cli.main import main

main()
