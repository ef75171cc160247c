from fabricwatch.cli import main

main()
