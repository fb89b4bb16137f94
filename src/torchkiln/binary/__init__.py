"""Read ELF, fatbin, wheel and conda files into plain values. Nothing that is read is ever run."""
