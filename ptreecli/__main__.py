from ptreecli.cli.main import main

main(prog_name="ptree")
