from qbackend.cli import main

main()
