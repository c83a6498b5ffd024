from depthc.cli.main import main

main()
