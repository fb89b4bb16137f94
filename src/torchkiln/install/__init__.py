"""Install the build that fits the torch that is there, and never replace that torch."""
