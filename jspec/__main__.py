from jspec.cli.main import main

main()
