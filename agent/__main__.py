from debug_agent.agent.cli import main

main()
