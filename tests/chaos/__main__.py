from tests.chaos.command import main
from tests.chaos.run import Script, run

main(Script(), run, "Send requests through faults, and check that none is lost, wrong or crossed.")
