"""Each module drives one real trainer on the CPU."""
