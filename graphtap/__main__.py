from graphtap.cli import main

main(prog_name="graphtap")
