from llm_server.cli import main

main(prog_name="llm-server")
