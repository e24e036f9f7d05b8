"""`profile_step`: what the engine made of a step, and where its time goes."""
