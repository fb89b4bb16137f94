"""The plain values that every stage shares, and the facts about torch and CUDA."""
