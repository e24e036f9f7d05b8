"""The digits data set that `fusetape train` uses when --data is not set."""
