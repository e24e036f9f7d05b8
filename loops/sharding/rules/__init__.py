"""The sharding rules. Each maps an op to its `Signature`. An op without one runs on gathered inputs."""
