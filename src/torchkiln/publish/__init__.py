"""Copy tested artifacts to where users install from. A published copy only grows."""
