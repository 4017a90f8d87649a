"""When work runs: CPU slots, the memory budget and admission."""
