from outlive.cli import main

main()
