"""Turn a raw artifact into ours: repair it, then add the label, the torch pin, the guard and the record."""
