"""The parts of ../parameter_server.py, which runs them."""
