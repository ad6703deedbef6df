from gpuslice.cli.app import main

main()
