"""One seed's training step, and the loop that runs it over many seeds."""
