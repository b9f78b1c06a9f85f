"""Tables, lookup and launch: what a deployed program needs."""
