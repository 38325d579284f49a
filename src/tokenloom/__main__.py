from tokenloom.cli import main

main()
