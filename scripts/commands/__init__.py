"""One module for each subcommand. `main` imports them by name. `experiment` has those of `run_app`."""
