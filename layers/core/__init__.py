"""The `Layer` base class and its machinery: calling conventions, masks, seeds and weights."""
